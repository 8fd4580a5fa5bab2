"""Writers that keep a file's index in memory, and write it when they are closed.

Each task process has a copy of one that was opened at import, and only the driver's is closed.
So what a step adds is lost, or spoils the file.
"""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

# By module and class, how to tell an open writer's file and how much it holds.
_STATES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("zipfile", "ZipFile"): lambda w: w.fp and (w.filename, len(w.filelist)),
    ("h5py", "File"): lambda w: w and w.mode != "r" and (w.filename, w.id.get_filesize()),
    ("pyarrow.parquet.core", "ParquetWriter"): lambda w: (
        w.is_open and w.file_handle and (w.where, w.file_handle.tell())
    ),
}


class Archives:
    def __init__(self) -> None:
        self.follow([])

    def follow(self, objects: Iterable[Any]) -> None:
        kinds = {getattr(sys.modules.get(m), name, None): f for (m, name), f in _STATES.items()}
        self._writers = [(each, kinds[type(each)]) for each in objects if type(each) in kinds]
        self._states = self._look()

    def grown(self) -> list[str]:
        """Name the files that have been added to since the last call."""
        before, self._states = self._states, self._look()
        pairs = zip(before, self._states, strict=True)
        return [os.path.basename(str(old[0])) for old, new in pairs if old and new and old != new]

    def _look(self) -> list[Any]:
        return [state(writer) for writer, state in self._writers]
