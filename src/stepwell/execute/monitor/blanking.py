"""This module has moved."""

from stepwell.execute.output import blank_metrics  # moved

__all__ = ["blank_metrics"]
