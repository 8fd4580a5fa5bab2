"""The uploaded projects of exports. They lie apart, since no run's record keeps them from `gc`."""

from pathlib import Path

from stepwell.jobs.bootstrap import fetch_files
from stepwell.model import serial
from stepwell.model.errors import DamagedError, StorageError
from stepwell.model.records import StoredFile
from stepwell.store.objects import Objects
from stepwell.store.store import Store
from stepwell.store.upkeep.exports import EXPORTS


def code_objects(store: Store) -> Objects:
    return Objects(store.volume, EXPORTS, store.digests, store.scratch, None)


def fetch_code(store: Store, listing: str, root: Path) -> None:
    objects = code_objects(store)
    try:
        fetch_files(objects, serial.loads(objects.get(listing), list[StoredFile]), root)
    except DamagedError as error:
        raise StorageError(
            f"the exported code isn't in {store.volume.url()}: {error.message}",
            "Tasks must see the store of the export: a bucket, or a folder that is mounted at the "
            "same path. If they do, export again.",
        ) from None
