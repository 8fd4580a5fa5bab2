"""Its names have moved."""

from stepwell.reports.display import choose_progress  # moved

__all__ = ["choose_progress"]
