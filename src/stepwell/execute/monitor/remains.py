"""This module has moved."""

from stepwell.execute.remains import UnreportedTask as Left  # moved
from stepwell.execute.remains import record_unreported as file_remains
from stepwell.execute.remains import recover_local

__all__ = ["Left", "file_remains", "recover_local"]
