"""A run of a sweep must find the files that its steps wrote, whoever has written there since."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stepwell.model.records import Result, StoredFile
from stepwell.reuse import written
from stepwell.reuse.kinds import FileContent
from stepwell.store.store import Store


class OwnFiles:
    """This knows each file as the run's steps have left it, and can put it back."""

    def __init__(self, root: Path, store: Store) -> None:
        self._root, self._store = root, store
        self._files: dict[str, StoredFile] = {}
        self.writers: dict[str, str] = {}  # By path, this node left it.

    def digests(self) -> dict[str, str]:
        return {path: file.digest or file.link for path, file in self._files.items()}

    def add(self, node: str, files: Iterable[StoredFile], edited: Iterable[str] = ()) -> None:
        """Note what a task has done to files. It has also `edited` some of its inputs in place."""
        for file in files:
            if file.cleared:
                below = [path for path in self._files if path.startswith(f"{file.path}/")]
                self._forget(below)
            if file.appended or not (file.digest or file.link):
                self._forget([file.path])  # Runs may add their lines to one file.
            elif written.is_in_project(file.path):
                self._files[file.path], self.writers[file.path] = file, node
            elif not file.link:
                self._take(node, file.path)
        for path in self._files.keys() & edited:
            self._take(node, path)

    def foreign_read(self, result: Result) -> str:
        """Name one of the run's files that a task has found otherwise than the run had left it."""
        for read in result.reads if self._files else ():
            own = self._files.get(read.subject) if read.kind == FileContent.name else None
            if own and own.digest and own.digest != read.state:
                return read.subject
        return ""

    def put_back(self) -> None:
        """Leave each file as the run's steps did. What stands in its place goes into the store."""
        moved = [file for file in self._files.values() if not self._is_intact(file)]
        for file in moved:
            with suppress(FileNotFoundError):
                self._keep(self._root / file.path)
        written.restore(moved, self._root, self._store)

    def _forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._files.pop(path, None)
            self.writers.pop(path, None)

    def _take(self, node: str, name: str) -> None:
        """Take a file as it is now, as no result holds its content."""
        self._forget([name])
        with suppress(OSError):
            status = (path := self._root / name).stat()
            is_private = written.is_private(status)
            self._files[name] = StoredFile(
                name, self._keep(path), status.st_size, private=is_private
            )
            self.writers[name] = node

    def _keep(self, path: Path) -> str:
        if path.is_symlink():
            return self._store.objects.put(os.fsencode(os.readlink(path)))
        digest = self._store.digests.digest(path)
        if written.lacks(self._store, {digest: path.stat().st_size}):
            written.keep(path, self._store)
        return digest

    def _is_intact(self, file: StoredFile) -> bool:
        with suppress(OSError):
            path = self._root / file.path
            return (
                os.readlink(path) == file.link
                if file.link
                else self._store.digests.digest(path) == file.digest
            )
        return False
