"""This module has moved."""

from stepwell.observe.machine import is_log, matching  # moved

__all__ = ["is_log", "matching"]
