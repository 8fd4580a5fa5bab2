"""Runs each batch in its own process tree on this machine."""
