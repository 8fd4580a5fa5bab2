"""Its names have moved."""

from stepwell.store.journals import (
    is_long,  # moved
    store_points,  # moved
)

__all__ = ["is_long", "store_points"]
