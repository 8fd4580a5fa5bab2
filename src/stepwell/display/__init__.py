"""Showing a run as it goes, on standard error."""
