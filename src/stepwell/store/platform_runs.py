"""Its names have moved."""

from stepwell.store.journals import (
    TaskJournal,  # moved
    status_so_far,  # moved
)

__all__ = ["TaskJournal", "status_so_far"]
