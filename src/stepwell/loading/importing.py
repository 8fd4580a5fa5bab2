"""This module has moved."""

from stepwell.loading.program import is_importing
from stepwell.loading.program import load_entry as enter  # moved

__all__ = ["enter"]


def __getattr__(name: str) -> bool:
    """`in_progress` has become `is_importing()`."""
    if name != "in_progress":
        raise AttributeError(name)
    return is_importing()
