"""Remote inputs, known by their version until somebody has fetched them, and then by content."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.folder import clone_file
from stepwell.filesystems.mirror import files_under, missing
from stepwell.filesystems.remote import Remote, RemoteFile
from stepwell.filesystems.volume import Volume
from stepwell.model.reads import ABSENT
from stepwell.model.urls import is_url, last_part
from stepwell.model.values import FILE, Value
from stepwell.store import trees


def is_remote(value: Value) -> bool:
    return value.codec == FILE and is_url(value.location)


class RemoteFiles:
    def __init__(self, volume: Volume, prefix: str, cache: Path) -> None:
        self._volume = volume
        self._prefix = prefix
        self._cache = cache
        self.remote = Remote()
        # All by the `own` digest of a file's value, which names its version.
        self._contents: dict[str, str] = {}
        self._copies: dict[str, Path] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._asked_for: set[str] = set()

    def value_of(self, file: RemoteFile) -> Value:
        if file.version:
            own = trees.digest_of("version", self.remote.identity(file.url), file.version)
        else:
            # Nothing vouches for the content, so the only check is to read it.
            copy = self._new_copy()
            own = self.remote.download(file, copy)
            self._contents[own], self._copies[own] = own, copy
        name = last_part(file.url)
        return trees.file_value(name, own, file.size, location=file.url, version=file.version)

    def files(self, urls: Sequence[str]) -> list[Value]:
        found = self.remote.stat_many(urls)
        if None in found:
            raise missing(urls[found.index(None)])
        return [self.value_of(file) for file in found if file]

    def folder(self, url: str) -> Value:
        entries = [(path, self.value_of(file)) for path, file in files_under(self.remote, url)]
        if not entries:
            raise missing(url)
        return trees.folder_value(last_part(url), entries, url)

    def state(self, url: str) -> str:
        """For a read of a file, or with a closing slash of a prefix."""
        if url.endswith("/"):
            return self.folder(url).digest
        file = self.remote.stat(url)
        return self.value_of(file).digest if file else ABSENT

    def content(self, url: str) -> str:
        """The digest of what is there now. It is downloaded only if its version is unknown."""
        if (found := self.remote.stat(url)) is None:
            return ABSENT
        file = self.value_of(found)
        self.recall([file])
        return self.fetched(file) or self.confirm(file)

    def upload(self, source: Path, url: str, content: str) -> None:
        if (found := self.remote.upload(source, url)).version:
            self._learn(self.value_of(found), content)

    def fetch(self, file: Value, target: Path) -> str:
        """Make a private copy, and return the digest of its content."""
        with self._locks.setdefault(file.own, threading.Lock()):
            if not file.version and file.own not in self._asked_for:
                # A file that was just written has no version yet. Next time it may have one.
                self._asked_for.add(file.own)
                self._volume.put(self._name_key(file), file.own.encode())
            # Most files are wanted once, so a copy is kept only of one that is wanted again.
            if file.own not in self._asked_for and file.own not in self._copies:
                self._asked_for.add(file.own)
                return self._download(file, target)
        content = self.confirm(file)
        clone_file(self._copies[file.own], target)
        return content

    def confirm(self, file: Value) -> str:
        """The digest of the content, from a copy that is kept for the task."""
        with self._locks.setdefault(file.own, threading.Lock()):
            if file.own not in self._copies:
                copy = self._new_copy()
                self._download(file, copy)
                self._copies[file.own] = copy
        return self._contents[file.own]

    def fetched(self, file: Value) -> str | None:
        """The content's digest, if this process has learnt it."""
        return self._contents.get(file.own)

    def recall(self, files: Sequence[Value]) -> dict[str, str]:
        """The content of each file if it is known, else that of the last with its name and size."""
        unknown = [file for file in files if file.own not in self._contents]
        found = self._volume.get_many([self._version_key(file) for file in unknown])
        for file, data in zip(unknown, found, strict=True):
            if data:
                self._contents[file.own] = data.decode(errors="replace")
        unknown = [file for file in unknown if file.own not in self._contents]
        found = self._volume.get_many([self._name_key(file) for file in unknown])
        guesses = zip(unknown, found, strict=True)
        return {f.own: data.decode(errors="replace") for f, data in guesses if data} | {
            file.own: self._contents[file.own] for file in files if file.own in self._contents
        }

    def confirm_all(self, files: Sequence[Value]) -> None:
        concurrently(self.confirm, files)

    def _download(self, file: Value, target: Path) -> str:
        content = self.remote.download(RemoteFile(file.location, file.size, file.version), target)
        self._learn(file, content)
        return content

    def _learn(self, file: Value, content: str) -> None:
        if self._contents.get(file.own) != content:
            self._contents[file.own] = content
            keys = self._version_key(file), self._name_key(file)
            self._volume.put_many([(key, content.encode()) for key in keys])

    def _new_copy(self) -> Path:
        self._cache.mkdir(parents=True, exist_ok=True)
        return self._cache / os.urandom(8).hex()

    def _version_key(self, file: Value) -> str:
        return f"{self._prefix}/{file.own[:2]}/{file.own}"

    def _name_key(self, file: Value) -> str:
        digest = trees.digest_of("name", file.name, file.size)
        return f"{self._prefix}/{digest[:2]}/{digest}"
