"""This module hands rows to the library that users look at tables with."""

from importlib import import_module
from typing import Any


def data_frame(rows: list[dict[str, Any]]) -> Any:
    return import_module("pandas").DataFrame(rows)
