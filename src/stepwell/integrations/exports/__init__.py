"""Pipelines are exported to Kubeflow Pipelines and Azure ML, which run them with no driver.

`planner` makes a plan for any platform, a `Platform` writes that in its own form, and `runtime` is
what each task of the exported pipeline runs.
"""
