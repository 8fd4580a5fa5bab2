"""Its names have moved."""

from stepwell.store.files import require  # moved

__all__ = ["require"]
