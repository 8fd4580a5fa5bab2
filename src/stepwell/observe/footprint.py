"""This module has moved."""

from stepwell.reuse.footprint import FileState, Footprint  # moved

__all__ = ["FileState", "Footprint"]
KINDS = frozenset(
    {"file", "listing", "glob", "path", "size", "link", "filled", "mode", "program", "env"}
)
