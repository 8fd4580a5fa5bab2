"""Its names have moved."""

from stepwell.store.format import dump_checked as seal  # moved
from stepwell.store.format import load_checked as unseal  # moved

__all__ = ["seal", "unseal"]
