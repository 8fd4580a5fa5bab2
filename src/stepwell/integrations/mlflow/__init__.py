"""This package mirrors runs to MLflow.

`section` is the config's key, and `mirror` is the driver's end. The rest runs in a process of its
own: `process` decides when to copy, `entries` says what, and `copier` tells MLflow.
"""
