"""Step folders: what a person can read years later without Stepwell."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from stepwell.model import serial
from stepwell.model.records import MetricPoint, StoredFile
from stepwell.storage.folder import append_to
from stepwell.storage.volume import Volume
from stepwell.store.objects import Objects

LOG = "log.txt"
DESCRIPTION = "step.json"
LIVE_METRICS = "metrics-so-far.jsonl"  # only while the step runs
_UPLOAD_SECONDS = 2
_NOT_IN_KEYS = r"[\0-\x1f\x7f\udc80-\udcff]"  # slow to compile, and most runs don't need it


def item_folder(folder: str, index: int) -> str:
    return f"{folder}/items/{index}"


def place_of(path: str) -> str:
    """Where an output file goes in its step's folder, on a disk as in a bucket.

    It can't replace one of ours, and what no key may hold is written as in a URL.
    """
    taken = path.partition("/")[0].casefold().lstrip("_") in (LOG, DESCRIPTION, LIVE_METRICS)
    path = f"_{path}" if taken else path
    return re.sub(_NOT_IN_KEYS, lambda c: f"%{os.fsencode(c[0])[0]:02X}", path)


def is_inside(volume: Volume, key: str) -> bool:
    """False if the key leaves the store, by its spelling or through a link."""
    if re.search(_NOT_IN_KEYS, key) or {"", ".", ".."} & set(key.split("/")):
        return False
    root, path = volume.local_path(""), volume.local_path(key)
    if root is None or path is None:
        return True
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(root), ""))


class _Input(Struct):
    digest: str
    summary: str


class _Read(Struct):
    kind: str
    subject: str
    state: str


class _Code(Struct):
    python: str
    parts: dict[str, str]
    description: str = ""


class Described(Struct):
    """The parts of `step.json` that reports read."""

    inputs: dict[str, _Input] = {}
    mapped: str = ""  # the input that holds a map's items
    code: _Code | None = None
    reads: list[_Read] = []
    files: dict[str, str] = {}


class LiveLog:
    """A file that can be read while it grows."""

    def __init__(self, volume: Volume, key: str) -> None:
        self._volume = volume
        self._key = key
        self._path = volume.local_path(self._key)
        self._text = bytearray()
        self._uploaded = -1
        self._due = 0.0
        self._lock = threading.Lock()

    def append(self, data: bytes) -> None:
        if self._path:
            append_to(self._path, data)
        else:
            with self._lock:
                self._text += data

    def upload_if_due(self) -> None:
        if self._text and time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._path:
            append_to(self._path, b"")
            return
        with self._lock:
            if len(self._text) != self._uploaded:
                self._volume.put(self._key, bytes(self._text))
                self._uploaded = len(self._text)
                # The whole log is sent each time, so a long one is sent less often.
                self._due = time.monotonic() + _UPLOAD_SECONDS + self._uploaded / 1e6


class StepFolders:
    def __init__(self, volume: Volume, objects: Objects) -> None:
        self._volume = volume
        self._objects = objects
        self.before_writing: Callable[[], None] = lambda: None  # raises if that is forbidden

    def live_log(self, folder: str) -> LiveLog:
        return LiveLog(self._volume, f"{folder}/{LOG}")

    def read_log(self, folder: str, start: int = 0) -> bytes:
        return self._volume.get(f"{folder}/{LOG}", start) or b""

    def live_metrics(self, folders: Sequence[str]) -> dict[str, list[MetricPoint]]:
        """What the running steps with these folders have logged. A torn line is passed over."""
        keys = {folder: f"{folder}/{LIVE_METRICS}" for folder in folders}
        keys = {folder: key for folder, key in keys.items() if is_inside(self._volume, key)}
        return {
            folder: [
                point
                for line in data.splitlines()
                for point in serial.loads_or_none(line, list[MetricPoint]) or ()
            ]
            for folder, data in zip(keys, self._volume.get_many([*keys.values()]), strict=True)
            if data
        }

    def description(self, folder: str) -> Described | None:
        key = f"{folder}/{DESCRIPTION}"
        data = self._volume.get(key) if is_inside(self._volume, key) else None
        return serial.loads_or_none(data, Described)

    def items(self, folder: str) -> list[int]:
        """Those of a map that have a folder."""
        return sorted(map(int, filter(str.isdecimal, self._volume.children(f"{folder}/items"))))

    def item_files(self, folder: str, items: Sequence[int]) -> dict[str, str]:
        """The digests of what these items of a map wrote, by their paths in the map's folder."""
        keys = [f"{item_folder(folder, item)}/{DESCRIPTION}" for item in items]
        return {
            f"items/{item}/{path}": digest
            for item, data in zip(items, self._volume.get_many(keys), strict=True)
            for path, digest in (serial.loads_or_none(data, Described) or Described()).files.items()
        }

    def write(
        self,
        folder: str,
        description: Mapping[str, object],
        outputs: Sequence[StoredFile],
        log: bytes | None = None,
    ) -> None:
        def copy(file: StoredFile) -> None:
            self._objects.publish(file.digest, f"{folder}/{place_of(file.path)}")

        self._objects.each(copy, [file for file in outputs if file.digest])
        if log is not None:
            self._volume.put(f"{folder}/{LOG}", log)
        self._volume.put(f"{folder}/{DESCRIPTION}", serial.readable(description))
