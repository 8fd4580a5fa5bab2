"""Its names have moved."""

from stepwell.model.sharing import (
    CLOSURE,  # moved
    EMPTY,  # moved
    GLOBAL,  # moved
    INHERITED,  # moved
    RESULT,  # moved
    SETTING,  # moved
    Effects,  # moved
    Hold,  # moved
    Marks,  # moved
    Origin,  # moved
    common_marks,  # moved
)

__all__ = [
    "CLOSURE",
    "EMPTY",
    "GLOBAL",
    "INHERITED",
    "RESULT",
    "SETTING",
    "Effects",
    "Hold",
    "Marks",
    "Origin",
    "common_marks",
]
