"""This module has moved."""

from stepwell.execute.fork_server import ForkServer as LocalBackend  # moved

__all__ = ["LocalBackend"]
