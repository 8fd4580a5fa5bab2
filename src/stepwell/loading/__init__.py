"""From a file's name to a traced graph that has passed its checks."""
