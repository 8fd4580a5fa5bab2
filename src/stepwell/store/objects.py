"""Immutable content, named by its digest."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.folder import FolderVolume
from stepwell.filesystems.permissions import is_private, make_private
from stepwell.filesystems.volume import Volume
from stepwell.fingerprint.files import FileDigests, digest_bytes, digest_file
from stepwell.model.errors import DamagedError, StorageError
from stepwell.store.suspects import Suspects
from stepwell.store.trash import Trash

_T = TypeVar("_T")

# Up to this size, looking at the content costs about as much as asking for its size.
_SMALL_BYTES = 1 << 20


def object_path(digest: str) -> str:
    return f"{digest[:2]}/{digest}"


class Objects:
    def __init__(
        self, volume: Volume, prefix: str, digests: FileDigests, cache: Path, trash: Trash | None
    ) -> None:
        """Only a store that a run writes to has a `trash`, and mends what it finds wrong."""
        self._trash = trash
        self._volume = volume
        self._prefix = prefix
        self._digests = digests
        self.suspects = Suspects(volume, f"{prefix}-damaged")
        self._stored: set[str] = set()
        self._private: set[str] = set()  # those of them that only the owner can read
        self._checked: set[str] = set()
        self._locks: dict[str, threading.Lock] = {}
        in_place = volume.local_path(prefix)
        self._is_local = in_place is not None
        # A run goes by the index for an object that nothing has touched. A report reads it all.
        self._recalls = self._is_local and trash is not None
        # Where `local` puts objects, each under its `object_path`.
        self.folder = in_place or cache
        self.base_url = volume.url(prefix)

    def key(self, digest: str) -> str:
        return f"{self._prefix}/{object_path(digest)}"

    def url(self, digest: str) -> str:
        return self._volume.url(self.key(digest))

    def put(self, data: bytes) -> str:
        digest = digest_bytes(data)
        if digest not in self._stored:
            self._volume.put(self.key(digest), data)
            self.suspects.clear(digest)
            self._stored.add(digest)
        return digest

    def put_file(
        self,
        path: Path,
        digest: str,
        *,
        consume: bool = False,
        private: bool = False,
        afresh: bool = False,
    ) -> None:
        """Store a file whose digest is known.

        With `consume` the file may be moved. Only its owner can read a `private` one, unless
        others could read that content already. With `afresh`, what a bucket holds isn't trusted.
        """
        if digest in self._stored and (private or digest not in self._private):
            return
        size, key = path.stat().st_size, self.key(digest)
        private = private and self._is_private(digest) is not False
        if size <= _SMALL_BYTES or not self._holds(digest, size, private, afresh):
            self._volume.upload(key, path, consume=consume, private=private)
            self.suspects.clear(digest)
            if self._is_local and size > _SMALL_BYTES:
                self._digests.remember(self.folder / object_path(digest), digest)
            elif consume and not self._is_local:
                os.replace(path, self._cache_path(digest))
                self._checked.add(digest)
        (self._private.add if private else self._private.discard)(digest)
        self._stored.add(digest)

    def get(self, digest: str) -> bytes:
        data = self._volume.get(self.key(digest))
        if data is None and self.take_back(digest):
            data = self._volume.get(self.key(digest))
        if data is None or digest_bytes(data) != digest:
            raise self._damage(digest, "missing" if data is None else "altered")
        return data

    def local(self, digest: str) -> Path:
        """A checked copy on this machine, for reading only."""
        path = self.folder / object_path(digest)
        with self._locks.setdefault(digest, threading.Lock()):
            if digest not in self._checked:
                if not self._is_local:
                    self._download(digest, self._cache_path(digest))
                elif not path.exists():
                    self.take_back(digest)
                self._check(digest, path)
                self._checked.add(digest)
        return path

    def bring(self, digests: Iterable[str]) -> None:
        wanted = [digest for digest in set(digests) if digest not in self._checked]
        self.each(self.local, wanted)

    def copy_to(self, digest: str, target: Path, *, private: bool = False) -> None:
        """Make a checked copy that the caller may change."""
        if private:
            make_private(target)
        try:
            if not self._download(digest, target):
                raise self._damage(digest, "missing")
            if self._recalls and target.stat().st_size > _SMALL_BYTES:
                self._check(digest, self.folder / object_path(digest))
            elif digest_file(target) != digest:
                raise self._damage(digest, "altered")
        except StorageError:
            target.unlink(missing_ok=True)
            raise
        if private:
            make_private(target)  # a download replaces the file

    def publish(self, digest: str, key: str) -> None:
        """Have the server copy an object, unchecked. It is for one that was just uploaded."""
        try:
            self._volume.copy(self.key(digest), key)
        except StorageError:
            if self._volume.sizes([self.key(digest)]) == [None] and not self.take_back(digest):
                raise self._damage(digest, "missing") from None
            self._volume.copy(self.key(digest), key)

    def each(self, action: Callable[[_T], object], things: Sequence[_T]) -> None:
        """Do something for each, at once where that means waiting for a server."""
        if self._is_local:
            for thing in things:
                action(thing)
        else:
            concurrently(action, things)

    def faults(self, sizes: dict[str, int]) -> dict[str, str]:
        """Which of these objects are missing or altered, as far as a quick look tells."""
        found = self._volume.sizes([self.key(digest) for digest in sizes])
        faults = {}
        for (digest, expected), size in zip(sizes.items(), found, strict=True):
            if size is None:
                faults[digest] = "missing"
            elif size != expected or digest in self.suspects.digests:
                faults[digest] = "altered"
            elif self._is_local and (fault := self._fault_in_place(digest, size)):
                faults[digest] = fault
        self._stored -= faults.keys()
        return faults

    def take_back(self, digest: str) -> bool:
        """From the trash, where a `gc` may have put it since this run found it."""
        return self._trash is not None and self._trash.take_back(self.key(digest))

    def forget(self) -> None:
        """Trust nothing that was seen so far."""
        self._stored.clear()
        self._checked.clear()

    def _download(self, digest: str, target: Path) -> bool:
        key = self.key(digest)
        if self._volume.download(key, target):
            return True
        return self.take_back(digest) and self._volume.download(key, target)

    def _holds(self, digest: str, size: int, private: bool, afresh: bool) -> bool:
        if not isinstance(self._volume, FolderVolume):
            return not afresh and not self.faults({digest: size})
        must_open = self._volume.group is not None and not private and self._is_private(digest)
        return not must_open and not self.faults({digest: size})

    def _is_private(self, digest: str) -> bool | None:
        """None if a folder has no such object, or if this is a bucket."""
        try:
            return is_private(self.folder / object_path(digest)) if self._is_local else None
        except OSError:
            return None

    def _fault_in_place(self, digest: str, size: int) -> str:
        """A large object is read only if it has been touched since it was last read."""
        read = self._digests.digest if size > _SMALL_BYTES else digest_file
        try:
            return "" if read(self.folder / object_path(digest)) == digest else "altered"
        except PermissionError:
            return "another user's private file"
        except OSError:
            return "altered"

    def _cache_path(self, digest: str) -> Path:
        path = self.folder / object_path(digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _check(self, digest: str, path: Path) -> None:
        try:
            actual = self._digests.digest(path) if self._recalls else digest_file(path)
        except OSError:
            raise self._damage(digest, "missing") from None
        if actual != digest:
            raise self._damage(digest, "altered")

    def _damage(self, digest: str, fault: str) -> DamagedError:
        self._stored.discard(digest)
        if fault == "altered" and self._trash:
            # Its size may be right, and then a quick look would go on trusting it.
            self._volume.delete(self.key(digest))
        elif fault == "altered":
            self.suspects.note(digest)
        return DamagedError(
            f"the stored object {self.url(digest)} is {fault}",
            "Run the pipeline again: the step that made it will run.",
        )
