"""Its names have moved."""

from stepwell.model.units import (
    Duration,  # moved
    format_seconds,  # moved
    iso_time,  # moved
    to_seconds,  # moved
)

__all__ = ["Duration", "format_seconds", "iso_time", "to_seconds"]
