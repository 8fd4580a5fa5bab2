"""This module has moved."""

from stepwell.reuse.current import hide_secrets  # moved

__all__ = ["hide_secrets"]
