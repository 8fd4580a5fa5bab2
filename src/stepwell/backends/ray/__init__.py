"""The `ray` backend runs jobs as tasks on a Ray cluster.

`backend` runs in the driver, `client` in a process beside it, and `cluster` on Ray's nodes.
"""
