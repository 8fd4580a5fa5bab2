"""This module has moved."""

from stepwell.observe.open_writers import compressors_among as among  # moved

__all__ = ["among"]
