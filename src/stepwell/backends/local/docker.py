"""This module has moved."""

from stepwell.backends.local.container import bind_mount, by_name  # moved

__all__ = ["bind_mount", "by_name"]
