"""The side of a batch that reaches the store: it starts the task process, and files its work."""
