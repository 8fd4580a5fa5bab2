"""This module has moved."""

from stepwell.jobs.submission import InputUploader  # moved

__all__ = ["InputUploader"]
