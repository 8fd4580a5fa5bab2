"""This module has moved."""

from stepwell.jobs.submission import SecretCheck  # moved

__all__ = ["SecretCheck"]
