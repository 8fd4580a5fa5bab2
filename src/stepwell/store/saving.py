"""Its names have moved."""

from stepwell.store.extraction import (
    save_files,  # moved
    write_file,  # moved
)

__all__ = ["save_files", "write_file"]
