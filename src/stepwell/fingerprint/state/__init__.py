"""The state that a pipeline's body or a script sets, and its way to each call."""
