"""How much space the parts of a store take, and which of them `gc` may touch."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from stepwell.filesystems.volume import Volume
from stepwell.store.store import INTERNAL

_BLOCK_BYTES = 4096


class Usage(NamedTuple):
    key: str
    size: int
    identity: object  # equal for the hard links of one file
    links: int = 1
    changed: float = 0  # a bucket's listing doesn't tell


class Space:
    """In a folder a file counts in whole blocks, and once however many names it has."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._is_folder = volume.local_path("") is not None
        self._real = cache(os.path.realpath)
        self.links: set[str] = set()  # those that were met on the way to a key
        self.unreadable: set[str] = set()

    def on_disk(self, size: int) -> int:
        return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES if self._is_folder else size

    def is_behind_link(self, key: str) -> bool:
        """Whether the way to the key passes a link, and so may lead to a user's own files."""
        if not self._is_folder or not (folder := key.rpartition("/")[0]):
            return False
        if self._real(self._volume.url(folder)) == f"{self._real(self._volume.url())}/{folder}":
            return False
        if not self.is_behind_link(folder):
            self.links.add(self._volume.url(folder))
        return True

    def files(self, prefixes: Iterable[str]) -> list[Usage]:
        """List what is at or under these keys. No link is followed."""
        if not self._is_folder:
            found = (each for prefix in prefixes for each in self._volume.walk(prefix).items())
            return [Usage(key, size, key) for key, size in found]
        return [f for key in prefixes if not self.is_behind_link(key) for f in self._scan(key)]

    def _scan(self, key: str) -> Iterator[Usage]:
        path = self._volume.url(key)
        try:
            status = os.lstat(path)
            if not stat.S_ISDIR(status.st_mode):
                size, identity = self.on_disk(status.st_size), (status.st_dev, status.st_ino)
                yield Usage(key, size, identity, status.st_nlink, status.st_mtime)
                return
            names = os.listdir(path)
            # A map has a folder for each item. The store's own are few, and stay when empty.
            if key.partition("/")[0] != INTERNAL:
                yield Usage(key, status.st_blocks * 512, key)
        except PermissionError:
            self.unreadable.add(path)
            return
        except OSError:  # it has gone
            return
        for name in names:
            yield from self._scan(f"{key}/{name}")


def total(files: Iterable[Usage]) -> int:
    return sum({file.identity: file.size for file in files}.values())


def changed_at(path: str | os.PathLike[str]) -> float:
    with suppress(OSError):
        return os.lstat(path).st_mtime
    return time.time()
