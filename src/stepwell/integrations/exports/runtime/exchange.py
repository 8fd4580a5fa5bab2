"""What the tasks of a run leave each other in the store."""

from collections.abc import Iterable
from typing import TypeVar

from msgspec import Struct

from stepwell.filesystems.volume import Volume
from stepwell.model.effects import Hold
from stepwell.model.errors import DamagedError
from stepwell.model.records import MetricPoint, StepStatus, StoredFile
from stepwell.model.values import Value
from stepwell.store.platform_runs import TaskJournal
from stepwell.store.sealing import seal, unseal
from stepwell.store.trees import digest_of

T = TypeVar("T")


class Ending(Struct, omit_defaults=True):
    """Of a part of the graph, with all that later parts may use."""

    status: StepStatus
    views: dict[str, Value] = {}  # its value as "", and a map's `pairs` and `failed`
    metrics: dict[str, dict[str, list[MetricPoint]]] = {}  # of each step in it
    written: list[StoredFile] = []  # into its copy of the project
    used_generators: list[str] = []
    drawn: list[tuple[str, int]] = []  # the generators that it or a part upstream drew from
    holds: list[Hold] = []  # what its result has in common with its arguments


def file_name(*parts: object) -> str:
    """Ids may be long, and differ in ways that a file system ignores."""
    return digest_of(*parts)[:16]


class Exchange:
    def __init__(self, volume: Volume, journal: TaskJournal) -> None:
        self._volume = volume
        self._journal = journal

    def put(self, name: object, record: Struct) -> None:
        self._volume.put(self._key(type(record), name), seal(record))

    def get(self, kind: type[T], names: Iterable[object]) -> list[T | None]:
        keys = [self._key(kind, name) for name in names]
        if self._volume.local_path(folder := self._journal.key("").rstrip("/")):
            self._volume.children(folder)  # NFS remembers that a file was missing, until this
        records = []
        for key, data in zip(keys, self._volume.get_many(keys), strict=True):
            records.append(unseal(data, kind))
            if data is not None and records[-1] is None:
                raise DamagedError(f"{self._volume.url(key)} is damaged", "Start another run.")
        return records

    def remove(self, kind: type, name: object) -> None:
        self._volume.delete(self._key(kind, name))

    def _key(self, kind: type, name: object) -> str:
        return self._journal.key(f"{kind.__name__.lower()}-{file_name(name)}.json")
