"""This package runs and plans a traced pipeline.

`GraphWalk` makes each node's tasks and looks them up, in the order that the scheduler gives.
`Driver` has an executor run the others, and tells a `NodeRecorder` for each node what happened.
"""
