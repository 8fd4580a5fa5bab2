"""This module reads the snapshot of a run's code, and writes its files into a folder."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stepwell.filesystems.paths import inside
from stepwell.model import serial
from stepwell.model.errors import DamagedError
from stepwell.model.records import Provenance, Snapshot, StoredFile
from stepwell.store.store import Store

SNAPSHOT_MEMO = "snapshot"  # This file of the store's local folder spares the next run all reading.


def read_snapshot(store: Store, provenance: Provenance) -> Snapshot | None:
    """Return a run's snapshot, or None if it has none or that is damaged."""
    with suppress(DamagedError):
        data = store.objects.get(provenance.snapshot) if provenance.snapshot else None
        return serial.loads_or_none(data, Snapshot)
    return None


def write_files(store: Store, files: Iterable[StoredFile], folder: Path) -> None:
    """Leave these files in a folder of Stepwell's own making, or take out the removed ones."""
    top = Path(os.path.realpath(folder))
    for file in sorted(files, key=lambda file: not file.removed):
        path = top / file.path
        # A link of the commit's may lead anywhere, and nothing is written through it.
        if ".." in Path(file.path).parts or not path.parent.resolve().is_relative_to(top):
            continue
        if path.is_symlink() or path.is_file():
            path.unlink()
        if file.removed:
            with suppress(OSError):
                os.removedirs(path.parent) if path.parent != top else None
        elif file.link:
            inside(top, file.path).symlink_to(file.link)
        else:
            store.materialise(file.as_value(), inside(top, file.path))
