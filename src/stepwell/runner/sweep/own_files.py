"""A run of a sweep must find the files as its steps left them, whoever has written there since."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stepwell.fingerprint.files import digest_bytes
from stepwell.model.reads import ABSENT, Read
from stepwell.model.records import Result, StoredFile
from stepwell.observe.machine import is_log
from stepwell.reuse import written
from stepwell.reuse.kinds import FileContent, FileSize
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

_SQLITE = b"SQLite format 3\0"


class OwnFiles:
    """This knows each path as the run's steps have left it, and can make it so again."""

    def __init__(self, root: Path, store: Store) -> None:
        self._root, self._store = root, store
        self._files: dict[str, StoredFile] = {}  # Those that the run has removed are here too.
        self._cleared: set[str] = set()  # These hold only the run's files. Each ends in a slash.
        self._absent: dict[str, str] = {}  # By path, this node found nothing there.
        # Other runs may have added to these databases, so they are put back only if they must be.
        self._edited: dict[str, StoredFile] = {}
        self._begun: dict[str, StoredFile] = {}  # These are the files before any append.
        self.grown: set[str] = set()  # Other runs have only appended to these.
        self.writers: dict[str, str] = {}  # By path, this node left it.

    def digests(self) -> dict[str, str]:
        """Describe each file, and each folder that holds only the run's files."""
        found = {path: file.digest or file.link or ABSENT for path, file in self._files.items()}
        return (
            dict.fromkeys(self._absent, ABSENT)
            | found
            | {
                folder: digest_of(sorted(e for e in found.items() if e[0].startswith(folder)))
                for folder in self._cleared
            }
        )

    def nodes(self) -> set[str]:
        """Name the nodes whose other calls may change these paths."""
        return {*self.writers.values(), *self._absent.values()}

    def left_by(self, node: str) -> list[str]:
        return [path for path, writer in self.writers.items() if writer == node]

    def add(
        self,
        node: str,
        files: Iterable[StoredFile],
        edited: Collection[str] = (),
        copies: Iterable[StoredFile] = (),
    ) -> None:
        """Note what a task has done to files. It has also `edited` some of its inputs in place.

        Its `copies` come before the disk, where another run may have written since.
        """
        taken = {each.path: each for each in copies}
        for file in files:
            self._absent.pop(file.path, None)
            if file.cleared:
                below = [path for path in self._files if path.startswith(f"{file.path}/")]
                self._forget(below)
                self._cleared.add(f"{file.path}/")
                self.writers[f"{file.path}/"] = node
            if file.appended:
                self._append(node, file)
            elif file.folder or file.cleared:
                self._forget([file.path])
            elif file.path not in self._files and self.has_database([file]):
                self._edited[file.path] = replace(file, wary=False)
            elif written.is_in_project(file.path):
                self._own(node, replace(file, wary=file.wary and file.path not in self._files))
                self._begun[file.path] = file
            elif file.digest:
                found = taken.get(file.path) or self._as_it_is(file.path)
                self._own(node, found if found.removed else replace(file, wary=False))
        for path in edited:
            found = taken.get(path) or self._as_it_is(path)
            if path in self._files:
                self._own(node, found)
            else:
                self._edited[path] = found

    def add_absent(self, node: str, path: str) -> None:
        """Note what a task has looked for in vain, as `unlink(missing_ok=True)` does too."""
        if written.is_in_project(path) and path not in self._files:
            self._absent.setdefault(path, node)

    def foreign_read(self, result: Result) -> str:
        """Name one of the run's files that a task has found otherwise than the run had left it."""
        for read in result.reads if self._files or self._edited else ():
            own = self._files.get(read.subject) or self._edited.get(read.subject)
            if own and own.digest and _differs(read, own):
                is_shared = own.wary and self._still_begins_so(self._begun[own.path])
                if is_shared and own.path in self.grown:
                    continue
                self._files[read.subject] = replace(own, wary=is_shared)
                return read.subject
        return ""

    def put_back(self, foreign: Collection[str] = ()) -> list[StoredFile]:
        """Leave each path as the run's steps did. What stands in its place goes into the store.

        Other runs have made the `foreign` paths anew. It returns those that the run has only
        looked for. A file that a step made since it was missing keeps what others have added.
        """
        strays = (StoredFile(path, removed=True) for path in foreign if path not in self._files)
        own = (e for e in self._files.values() if e.path in foreign or not self._may_be_shared(e))
        moved = [file for file in (*strays, *own) if not self._is_intact(file)]
        aside = [self._as_it_is(e.path) for e in moved if e.removed and e.path in self._absent]
        for file in moved:
            with suppress(FileNotFoundError):
                written.keep_content(self._root / file.path, self._store)
        written.restore(moved, self._root, self._store)
        for file in (each for each in moved if each.removed):
            self._prune(os.path.dirname(file.path))
        return aside

    def has_database(self, files: Iterable[StoredFile]) -> bool:
        """Tell whether a task has made a file that other runs may well add rows to."""
        return any(_is_database(self._root / file.path) for file in files if file.digest)

    def _still_begins_so(self, begun: StoredFile) -> bool:
        with suppress(OSError), open(self._root / begun.path, "rb") as found:
            return digest_bytes(found.read(begun.size)) == begun.digest
        return False

    def _may_be_shared(self, file: StoredFile) -> bool:
        return file.wary and bool(file.digest) and (self._root / file.path).is_file()

    def _prune(self, folder: str) -> None:
        """Remove the empty folders that another run has made in a cleared one."""
        with suppress(OSError):
            while folder.startswith(tuple(self._cleared)):
                os.rmdir(self._root / folder)
                folder = os.path.dirname(folder)

    def _own(self, node: str, file: StoredFile) -> None:
        self._files[file.path], self.writers[file.path] = file, node
        self._edited.pop(file.path, None)

    def _append(self, node: str, added: StoredFile) -> None:
        """Runs may add their lines to one file, unless each begins it anew."""
        own = self._files.get(added.path)
        if own is None and added.path.startswith(tuple(self._cleared)):
            own = StoredFile(added.path)
        is_kept = added.digest or added.data is not None
        if own is None or own.link or is_log(added.path) or not is_kept:
            self._forget([added.path])
            return
        data = self._store.objects.get(own.digest) if own.digest else b""
        data += written.added_bytes(added, self._store)
        digest = self._store.objects.put(data)
        self._own(node, replace(own, digest=digest, size=len(data), removed=False))

    def _forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._files.pop(path, None)
            self._edited.pop(path, None)
            self.writers.pop(path, None)

    def _as_it_is(self, name: str) -> StoredFile:
        return written.as_it_is(name, self._root, self._store)

    def _is_intact(self, file: StoredFile) -> bool:
        path = self._root / file.path
        if file.removed:
            return not (path.is_file() or path.is_symlink())
        with suppress(OSError):
            return (
                os.readlink(path) == file.link
                if file.link
                else self._store.digests.digest(path) == file.digest
            )
        return False


def _differs(read: Read, file: StoredFile) -> bool:
    if read.kind == FileSize.name:
        return read.state != FileSize().of_file(file.size)
    return read.kind == FileContent.name and read.state != file.digest


def _is_database(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE
    return False
