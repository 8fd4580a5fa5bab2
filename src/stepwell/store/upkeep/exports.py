"""What exported pipelines need. A platform may start one at any time, so none ever expires."""

from msgspec import Struct

from stepwell.filesystems.folder import PARTIAL_SUFFIX
from stepwell.filesystems.volume import Volume
from stepwell.store.sealing import seal, unseal
from stepwell.store.store import INTERNAL

EXPORTS = f"{INTERNAL}/exports"
_RECORDS = f"{EXPORTS}/records"


class ExportRecord(Struct):
    pipeline: str
    output: str  # the exported file's name
    exported: str  # in UTC
    objects: list[str]


def keep_export(volume: Volume, listing: str, record: ExportRecord) -> None:
    volume.put(f"{_RECORDS}/{listing}.json", seal(record))


def unneeded_code(volume: Volume, keys: dict[str, int]) -> dict[str, int]:
    """Those of these keys that no record names. None, if a record can't be read."""
    needed: set[str] = set()
    names = [key for key in volume.walk(_RECORDS) if not key.endswith(PARTIAL_SUFFIX)]
    for data in volume.get_many(names):
        if record := unseal(data, ExportRecord):
            needed.update(record.objects)
        elif data is not None:
            return {}
    return {
        key: size
        for key, size in keys.items()
        if key.rpartition("/")[2] not in needed and not key.startswith(f"{_RECORDS}/")
    }
