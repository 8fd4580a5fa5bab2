"""This module has moved."""

from stepwell.reuse.footprint import OwnChanges, place_of  # moved

__all__ = ["OwnChanges", "place_of"]
