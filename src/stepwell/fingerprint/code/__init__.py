"""Digests of the code that a step can reach."""
