"""Step folders: what a person can read years later without Stepwell."""

import os
import re
import threading
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from stepwell.model import serial
from stepwell.model.records import StoredFile
from stepwell.storage.folder import append_to
from stepwell.storage.volume import Volume
from stepwell.store.objects import Objects

LOG = "log.txt"
DESCRIPTION = "step.json"
_UPLOAD_SECONDS = 2
_NOT_IN_KEYS = re.compile(r"[\0-\x1f\x7f\udc80-\udcff]")


def item_folder(folder: str, index: int) -> str:
    return f"{folder}/items/{index}"


def place_of(path: str) -> str:
    """Where an output file goes in its step's folder, on a disk as in a bucket.

    It can't replace one of ours, and what no key may hold is written as in a URL.
    """
    taken = path.partition("/")[0].casefold().lstrip("_") in (LOG, DESCRIPTION)
    return _NOT_IN_KEYS.sub(lambda c: f"%{os.fsencode(c[0])[0]:02X}", f"_{path}" if taken else path)


class _Described(Struct):
    files: dict[str, str] = {}


class LiveLog:
    """A step's log, which can be read while it grows."""

    def __init__(self, volume: Volume, folder: str) -> None:
        self._volume = volume
        self._key = f"{folder}/{LOG}"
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

    def live_log(self, folder: str) -> LiveLog:
        return LiveLog(self._volume, folder)

    def read_log(self, folder: str, start: int = 0) -> bytes:
        return self._volume.get(f"{folder}/{LOG}", start) or b""

    def item_files(self, folder: str) -> dict[str, str]:
        """The digests of what a map's items wrote, by their paths in the map's folder."""
        items = sorted(filter(str.isdigit, self._volume.children(f"{folder}/items")), key=int)
        keys = [f"{item_folder(folder, int(item))}/{DESCRIPTION}" for item in items]
        return {
            f"items/{item}/{path}": digest
            for item, data in zip(items, self._volume.get_many(keys), strict=True)
            for path, digest in (
                serial.loads_or_none(data, _Described) or _Described()
            ).files.items()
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
