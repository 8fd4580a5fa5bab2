"""Its names have moved."""

from stepwell.store.files import is_remote  # moved

__all__ = ["is_remote"]
