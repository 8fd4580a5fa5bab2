"""Its names have moved."""

from stepwell.model.sharing import (
    COPIES,  # moved
    OBJECTS,  # moved
    Seed,  # moved
    Sharing,  # moved
)
from stepwell.model.sharing import RandomStream as Stream  # moved

__all__ = ["COPIES", "OBJECTS", "Seed", "Sharing", "Stream"]
