"""The task process, where a step is called."""
