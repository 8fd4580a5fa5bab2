"""Runs one batch of tasks. The same code on every backend."""
