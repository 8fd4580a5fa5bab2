"""This module has moved."""

from stepwell.execute.fork_server import has_users_threads  # moved

__all__ = ["has_users_threads"]
