"""This module measures the space that the parts of a store take, and says why `gc` left them."""

import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from stepwell.filesystems.paths import INTERNAL
from stepwell.filesystems.volume import Volume

_BLOCK_BYTES = 4096
_OF_RUNS = ("objects", "copies", "results", "variants", "journals", "checkpoints", "jobs")
_IN_PROGRESS = ("scratch", "outputs", "trash")


class FileUsage(NamedTuple):
    """The space that one file or folder of the store takes."""

    key: str
    size: int
    identity: object  # It is equal for the hard links of one file.
    links: int = 1
    changed: float = 0  # It was last written at this time, which a bucket's listing doesn't tell.


class Space:
    """Measures a store's files, and keeps `gc` from following links out of the store.

    In a folder a file counts in whole blocks, and once however many names it has.
    """

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._is_folder = volume.local_path("") is not None
        self._real = cache(os.path.realpath)
        self.links: set[str] = set()  # It has met these links on the way to a key.
        self.unreadable: set[str] = set()

    def on_disk(self, size: int) -> int:
        return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES if self._is_folder else size

    def is_behind_link(self, key: str) -> bool:
        """Tell whether the way to the key passes a link, and so may lead to a user's files."""
        if not self._is_folder or not (folder := key.rpartition("/")[0]):
            return False
        if self._real(self._volume.url(folder)) == f"{self._real(self._volume.url())}/{folder}":
            return False
        if not self.is_behind_link(folder):
            self.links.add(self._volume.url(folder))
        return True

    def files(self, prefixes: Iterable[str]) -> list[FileUsage]:
        """List what is at or under these keys. No link is followed."""
        if not self._is_folder:
            found = (each for prefix in prefixes for each in self._volume.walk(prefix).items())
            return [FileUsage(key, size, key) for key, size in found]
        return [f for key in prefixes if not self.is_behind_link(key) for f in self._scan(key)]

    def _scan(self, key: str) -> Iterator[FileUsage]:
        path = self._volume.url(key)
        try:
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                size, identity = self.on_disk(status.st_size), (status.st_dev, status.st_ino)
                yield FileUsage(key, size, identity, status.st_nlink, status.st_mtime)
                return
            names = os.listdir(path)
            # A map has a folder for each item. The store's own are few, and stay when empty.
            if key.partition("/")[0] != INTERNAL:
                yield FileUsage(key, status.st_blocks * 512, key)
        except PermissionError:
            self.unreadable.add(path)
            return
        except OSError:  # It has gone.
            return
        for name in names:
            yield from self._scan(f"{key}/{name}")


def total(files: Iterable[FileUsage]) -> int:
    """Add up the sizes, counting the hard links of one file once."""
    return sum({file.identity: file.size for file in files}.values())


def changed_at(path: str | os.PathLike[str]) -> float:
    """Return when the path was last written. One that can't be seen counts as new."""
    with suppress(OSError):
        return os.lstat(path).st_mtime
    return time.time()


@dataclass
class KeptSpace:
    """A share of a store that is still too large after `gc`, and the reason why it stays."""

    bytes: int
    reason: str


def explain_kept(files: Iterable[FileUsage], *, labelled: bool, active: bool) -> list[KeptSpace]:
    """Group the files that are left by the reason why they stay, largest group first.

    `labelled` says that runs were spared for their labels, and `active` that some are going on.
    """
    spared = ["--keep-label spares"] * labelled + ["are going on"] * active
    stuck = "what you may not remove, or what a process still uses"
    of_runs = f"the runs that {' or that '.join(spared)}, and all they use" if spared else stuck
    waiting = "working folders and trash, until the runs that are going on have ended"
    reasons = {
        **dict.fromkeys(("step folders", *_OF_RUNS), of_runs),
        **dict.fromkeys(_IN_PROGRESS, waiting if active else stuck),
        "exports": "the code of exported pipelines, until their records are deleted",
    }
    sizes: Counter[str] = Counter()
    for file in {file.identity: file for file in files}.values():
        sizes[reasons.get(_area(file.key), "the store's own records and index")] += file.size
    return [KeptSpace(size, reason) for reason, size in sizes.most_common() if size]


def _area(key: str) -> str:
    top, *rest = key.split("/")
    if top != INTERNAL:
        return "step folders"
    return rest[1] if rest[0] == "local" and rest[1:] else rest[0]
