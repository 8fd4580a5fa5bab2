"""Step folders: what a person can read years later without Stepwell."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stepwell.filesystems.folder import FolderVolume
from stepwell.filesystems.volume import Volume
from stepwell.model import serial
from stepwell.model.errors import StorageError
from stepwell.model.records import MetricPoint, StepRecord, StoredFile
from stepwell.model.values import FILE, Value
from stepwell.store.copies import SharedCopies
from stepwell.store.objects import Objects

LOG = "log.txt"
DESCRIPTION = "step.json"
LIVE_METRICS = "metrics-so-far.jsonl"  # only while the step runs
EARLIER_LOG = "log-before-resume.txt"
EARLIER_FILES = "files-before-resume"
POINTS = "metric-points.json"  # the series that are too long for `step.json`
_OURS = (LOG, DESCRIPTION, LIVE_METRICS, EARLIER_LOG, EARLIER_FILES, POINTS)
_UPLOAD_SECONDS = 2
_BLOCK_BYTES = 4096
# What a step may spend on plain copies: the bytes of one file, and of all its files.
_COPIES_IN_FOLDER = 16 << 10, 64 << 10
_COPIES_IN_BUCKET = 1 << 20, 1 << 20
_NOT_IN_KEYS = r"[\0-\x1f\x7f\udc80-\udcff]"  # slow to compile, and most runs don't need it


def item_folder(folder: str, index: int) -> str:
    return f"{folder}/items/{index}"


def place_of(path: str) -> str:
    """Where an output file goes in its step's folder, on a disk as in a bucket.

    It can't replace one of ours, and what no key may hold is written as in a URL.
    """
    taken = path.partition("/")[0].casefold().lstrip("_") in _OURS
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
    private: list[str] = []


class LiveLog:
    """A file that can be read while it grows."""

    def __init__(self, volume: Volume, key: str) -> None:
        self._volume = volume
        self._key = key
        self.may_be_shared = True  # with the equal logs of other runs
        self._text = bytearray()
        self._uploaded = -1
        self._due = 0.0
        self._lock = threading.Lock()

    def append(self, data: bytes) -> None:
        if isinstance(self._volume, FolderVolume):
            if self.may_be_shared and (earlier := self._volume.get(self._key)):
                self._volume.put(self._key, earlier)
            self.may_be_shared = False
            self._volume.append(self._key, data)
        else:
            with self._lock:
                self._text += data

    def upload_if_due(self) -> None:
        if self._text and time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if isinstance(self._volume, FolderVolume):
            self.append(b"")
            return
        with self._lock:
            if len(self._text) != self._uploaded:
                self._volume.put(self._key, bytes(self._text))
                self._uploaded = len(self._text)
                # The whole log is sent each time, so a long one is sent less often.
                self._due = time.monotonic() + _UPLOAD_SECONDS + self._uploaded / 1e6


class Allowance:
    """A step's folder gets plain copies of a few small files, so that a reused run stays small."""

    def __init__(self, largest: int, total: int) -> None:
        self._largest = largest
        self._left = total

    def covers(self, size: int) -> bool:
        """If it does, that much of it is spent."""
        cost = max(size, _BLOCK_BYTES)
        if size > self._largest or cost > self._left:
            return False
        self._left -= cost
        return True


class StepFolders:
    def __init__(self, volume: Volume, objects: Objects, copies: SharedCopies | None) -> None:
        """A bucket has no `copies`."""
        self._copies = copies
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

    def items(self, step: StepRecord) -> list[int]:
        """Give a map's items that have a folder. Before a resume it may have had more."""
        names = filter(str.isdecimal, self._volume.children(f"{step.folder}/items"))
        return sorted(index for index in map(int, names) if index < step.total)

    def item_files(self, folder: str, items: Sequence[int]) -> dict[str, Value]:
        """Give what these items of a map wrote, by their paths in the map's folder."""
        found = self._volume.get_many([f"{item_folder(folder, i)}/{DESCRIPTION}" for i in items])
        described = (serial.loads_or_none(data, Described) or Described() for data in found)
        return {
            f"items/{item}/{path}": Value(FILE, object=digest, private=path in each.private)
            for item, each in zip(items, described, strict=True)
            for path, digest in each.files.items()
            if digest
        }

    def allowance(self) -> Allowance:
        return Allowance(*(_COPIES_IN_FOLDER if self._copies else _COPIES_IN_BUCKET))

    def write(
        self,
        folder: str,
        description: Mapping[str, object],
        outputs: Sequence[StoredFile],
        log: bytes | None = None,
        *,
        allowance: Allowance | None = None,
        reused: bool = False,
        points: StoredFile | None = None,
    ) -> None:
        """A map's items share one `allowance`. `points` holds the step's long series."""
        allowance = allowance or self.allowance()
        files = {place_of(file.path): file for file in outputs if file.digest}
        files |= {POINTS: points} if points else {}
        if outputs and "files" not in description:  # they were left by a step that gave no result
            own = {place: file for place, file in files.items() if file is not points}
            description = {**description, "files": {p: file.digest for p, file in own.items()}}
            description |= (
                {"private": private} if (private := [p for p in own if own[p].private]) else {}
            )
        places = sorted(files, key=lambda place: files[place].size)
        small = {place for place in places if allowance.covers(files[place].size)}
        if reused and not self._copies and len(small) < len(files):
            named = (place for place in files if place not in small)
            objects = {place: self._objects.key(files[place].digest) for place in named}
            description, places = {**description, "objects": objects}, list(small)
        self._objects.each(
            lambda place: self._copy(files[place], f"{folder}/{place}", place in small, reused),
            places,
        )
        if log is not None:
            self._volume.put(f"{folder}/{LOG}", log)
            if self._copies and len(log) > _BLOCK_BYTES and not allowance.covers(len(log)):
                self._copies.absorb(f"{folder}/{LOG}")
        self._volume.put(f"{folder}/{DESCRIPTION}", serial.readable(description))

    def set_aside(self, folder: str, outputs: Sequence[StoredFile]) -> None:
        """Move away the files that a resumed step made earlier, and hasn't made again."""
        earlier = self.description(folder) or Described()
        for place in earlier.files.keys() - {place_of(file.path) for file in outputs}:
            if is_inside(self._volume, key := f"{folder}/{place}"):
                with suppress(StorageError, OSError):
                    self._volume.move(key, f"{folder}/{EARLIER_FILES}/{place}")
                    if path := self._volume.local_path(key):
                        os.removedirs(path.parent)  # a file may now take an empty folder's name

    def finish_log(self, folder: str, log: LiveLog) -> None:
        """A long log shares its space with those of the runs that reuse the step."""
        log.flush()
        key = f"{folder}/{LOG}"
        if self._copies and (self._volume.sizes([key])[0] or 0) > _COPIES_IN_FOLDER[0]:
            self._copies.absorb(key)
            log.may_be_shared = True

    def _copy(self, file: StoredFile, key: str, is_small: bool, reused: bool) -> None:
        def fill(partial: str) -> None:
            os.stat(os.path.dirname(partial))  # so that a missing folder is made, and is no damage
            self._objects.copy_to(file.digest, Path(partial))

        if self._copies and not is_small:
            self._copies.place(key, file.digest, fill, private=file.private, reused=reused)
        elif isinstance(self._volume, FolderVolume):
            self._volume.place(key, fill, private=file.private)
        elif reused:
            self._volume.put(key, self._objects.get(file.digest))
        else:
            self._objects.publish(file.digest, key)
