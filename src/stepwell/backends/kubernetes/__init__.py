"""The `kubernetes` backend runs jobs on a Kubernetes cluster.

`manifests` turns a target into objects, `backend` sends them, and `states` reads their status.
"""
