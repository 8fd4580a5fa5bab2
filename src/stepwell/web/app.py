"""Its names have moved."""

from stepwell.web.server import PAGES  # moved

__all__ = ["PAGES"]
