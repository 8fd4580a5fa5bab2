"""Its names have moved."""

from stepwell.jobs.orphans import recover  # moved

__all__ = ["recover"]
