"""The code of exported pipelines is kept as long as a record names it.

A platform may start such a pipeline at any time, so no record ever expires.
"""

from msgspec import Struct

from stepwell.filesystems.folder import PARTIAL_SUFFIX
from stepwell.filesystems.paths import INTERNAL
from stepwell.filesystems.volume import Volume
from stepwell.store.format import dump_checked, load_checked

EXPORTS = f"{INTERNAL}/exports"
_RECORDS = f"{EXPORTS}/records"


class ExportRecord(Struct):
    """The record of one export. It keeps `gc` from removing the export's code."""

    pipeline: str  # The pipeline has this name.
    output: str  # The exported file has this name.
    exported: str  # It was exported at this time, in UTC.
    objects: list[str]  # Its code lies in these objects.


def keep_export(volume: Volume, listing: str, record: ExportRecord) -> None:
    """Record an export under the digest of its listing of files."""
    volume.put(f"{_RECORDS}/{listing}.json", dump_checked(record))


def unneeded_code(volume: Volume, keys: dict[str, int]) -> dict[str, int]:
    """Pick the keys that no record names. If a record can't be read, all are needed."""
    needed: set[str] = set()
    names = [key for key in volume.walk(_RECORDS) if not key.endswith(PARTIAL_SUFFIX)]
    for data in volume.get_many(names):
        if record := load_checked(data, ExportRecord):
            needed.update(record.objects)
        elif data is not None:
            return {}
    return {
        key: size
        for key, size in keys.items()
        if key.rpartition("/")[2] not in needed and not key.startswith(f"{_RECORDS}/")
    }
