"""Turns live objects into stored values, and back."""
