"""Its names have moved."""

from stepwell.store.journals import still_driven  # moved

__all__ = ["still_driven"]
