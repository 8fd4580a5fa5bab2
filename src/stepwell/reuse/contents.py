"""This module has moved."""

from stepwell.reuse.current import content_key  # moved

__all__ = ["content_key"]
