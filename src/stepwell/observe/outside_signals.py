"""This module has moved."""

from stepwell.observe.process_tree import take_outside_signal as take  # moved

__all__ = ["take"]
