"""This module has moved."""

from stepwell.reuse.wording import Describe, read_description, reason_diff, source_diff  # moved

__all__ = ["Describe", "read_description", "reason_diff", "source_diff"]
