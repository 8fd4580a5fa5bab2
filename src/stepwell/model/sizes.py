"""Its names have moved."""

from stepwell.model.units import (
    format_bytes,  # moved
    to_bytes,  # moved
)

__all__ = ["format_bytes", "to_bytes"]
