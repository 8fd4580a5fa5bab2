"""This module has moved."""

from stepwell.backends.local.target import usable_cores, usable_gpus, usable_memory  # moved

__all__ = ["usable_cores", "usable_gpus", "usable_memory"]
