"""Digests of code, values, files and libraries."""
