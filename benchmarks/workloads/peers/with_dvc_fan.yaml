stages:
  square:
    foreach: ${numbers}
    do:
      cmd: python with_dvc.py square ${item} squares/${item}.json
      deps: [with_dvc.py]
      outs: ["squares/${item}.json"]
  merge:
    cmd: python with_dvc.py merge squares result.json
    deps: [with_dvc.py, squares]
    outs: [result.json]
