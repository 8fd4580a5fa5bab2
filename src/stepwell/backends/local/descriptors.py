"""This module has moved."""

from stepwell.execute.fork_server import affordable_slots  # moved

__all__ = ["affordable_slots"]
