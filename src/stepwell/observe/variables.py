"""This module has moved."""

from stepwell.libraries import all_facts
from stepwell.observe.machine import GPUS, value_of  # moved

POOLS = all_facts("pool_variables")
__all__ = ["GPUS", "value_of"]
