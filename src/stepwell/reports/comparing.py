"""Its names have moved."""

from stepwell.reports.comparison import (
    Comparison,  # moved
    compare,  # moved
    some_of,  # moved
)
from stepwell.reports.comparison import ComparisonRow as Row  # moved

__all__ = ["Comparison", "Row", "compare", "some_of"]
