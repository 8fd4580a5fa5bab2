"""This module has moved."""

from stepwell.observe.leftovers import StartedPrograms as Programs  # moved

__all__ = ["Programs"]
