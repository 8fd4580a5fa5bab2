"""This module has moved."""

from stepwell.observe.open_writers import awaited_queues as awaited  # moved
from stepwell.observe.open_writers import drain_queue as drain

__all__ = ["awaited", "drain"]
