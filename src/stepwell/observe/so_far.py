"""This module has moved."""

from stepwell.observe.observation import last_save, observed, without_reads_after  # moved

__all__ = ["last_save", "observed", "without_reads_after"]
