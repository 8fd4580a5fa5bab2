"""This module has moved."""

from stepwell.execute import terminal  # moved

__all__ = ["terminal"]
