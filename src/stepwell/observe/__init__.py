"""What a running step reads: the Linux watcher and the Python hooks."""
