store: store
profiles:
  job:
    compute:
      work: {env: {AS_JOB: "1"}}
  export:
    store: /srv/project/store
    compute:
      __default__: {backend: azureml, cluster_name: cpu, environment: "train:3"}
