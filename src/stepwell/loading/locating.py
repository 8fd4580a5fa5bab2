"""This module has moved."""

from stepwell.loading.loader import PipelineLocation as Target  # moved
from stepwell.loading.loader import load as load  # moved
from stepwell.loading.loader import locate as locate  # moved

__all__ = ["Target"]
