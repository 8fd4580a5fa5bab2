"""Copies the files that a task made into the store."""

import os
import re
import stat
import tempfile
from binascii import crc32
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stepwell.execute.inputs import remote_value
from stepwell.execute.messages import SPEC_FILE
from stepwell.filesystems.folder import clone_file, make_private
from stepwell.fingerprint.files import digest_file
from stepwell.libraries import all_facts
from stepwell.model.reads import Read
from stepwell.model.records import StoredFile
from stepwell.model.urls import is_url, without_credentials
from stepwell.model.values import ARGUMENT, DIR, FILE, SOURCE_DIR, Value
from stepwell.observe.machine import is_log
from stepwell.observe.observation import Appended
from stepwell.observe.scope import ancestors
from stepwell.reuse.current import CurrentState
from stepwell.reuse.footprint import Footprint
from stepwell.reuse.kinds import FileContent, FolderListing
from stepwell.reuse.tasks import Task
from stepwell.reuse.written import is_in_project, is_private
from stepwell.store import trees
from stepwell.store.files import require

_SEARCHED_BYTES = 1 << 20
_INLINE_BYTES = 1 << 10


def _placed(stored: Value, wanted: Value) -> Value:
    return replace(stored, place=wanted.place)


class FileSnapshots:
    """Stores one task's files: those in its value, in `output_dir`, and elsewhere.

    Each is copied before it is hashed, so that the digest is that of what is stored.
    """

    def __init__(
        self, current: CurrentState, task: Task, footprint: Footprint, folder: Path
    ) -> None:
        self._store = current.store
        self._current = current
        self._task = task
        self._footprint = footprint
        self._folder = folder
        self._outputs: Path | None = None
        self._files: dict[Path, Value] = {}
        self.reads: list[Read] = []  # Returning data that the task didn't make is a read of it.
        self.contains_root = False  # Some file spells the project's absolute path.

    def value(self, value: Value) -> Value:
        """Store the task's value, with the files and folders in it."""
        self._store.values.adopt(value, self._folder)
        arguments = self._task.data()

        def stored(part: Value) -> Value | None:
            if part.codec == ARGUMENT:
                return _placed(self._handed_on(arguments[part.slot]), part)
            if part.is_source:
                return _placed(self._source(part.location, part.codec == SOURCE_DIR), part)
            return None

        return trees.rebuilt(value, stored, str(self._current.root))

    def outputs(self, folder: Path) -> list[StoredFile]:
        """Store the files in `output_dir`. Call it before `value`, which may hold them too."""
        if not folder.is_dir():
            return []
        self._outputs = folder
        listed = self._store.local_files.folder(folder, self._file)
        return [
            StoredFile(key, file.object, file.size, file.executable, private=file.private)
            for key, file in listed.entries()
            if file.codec == FILE
        ]

    def written(self) -> list[StoredFile]:
        """Store what the task did to paths outside `output_dir`."""
        footprint = self._footprint
        cleared, wary = set(footprint.cleared), set(footprint.wary)
        files = [
            StoredFile(name, removed=True, cleared=name in cleared) for name in footprint.removed
        ]
        for name in sorted([*footprint.made, *footprint.written]):
            if file := self._left_at(name):
                is_cleared = file.folder and name in cleared
                files.append(replace(file, cleared=is_cleared, wary=name in wary))
        return files + [self._appended(*each) for each in sorted(footprint.appended.items())]

    def consumed(self) -> list[StoredFile]:
        """Store what became of the inputs that the task changed or removed."""
        cleared = self._footprint.cleared
        return [
            self._left_at(name) or StoredFile(name, removed=True, cleared=name in cleared)
            for name in filter(is_in_project, self._footprint.consumed)
        ]

    def _left_at(self, name: str) -> StoredFile | None:
        path = self._current.root / name
        if path.is_symlink():
            # With its target in the store, a later hit may replace it.
            target = os.readlink(path)
            data = os.fsencode(target)
            return StoredFile(name, self._store.objects.put(data), len(data), link=target)
        if path.is_dir():
            return StoredFile(name, folder=True, private=is_private(path.stat()))
        if not path.is_file():
            return None
        file = (self._file if is_in_project(name) else self._store.local_files.file)(path)
        private = is_private(path.stat())
        return StoredFile(name, file.own, file.size, file.executable, private=private)

    def _appended(self, name: str, appended: Appended) -> StoredFile:
        """Store the bytes that the task added to a file.

        The record has no content if they can't be kept, and a hit that needs them runs the step.
        """
        size = sum(end - start for start, end, *_ in appended.spans)
        path = os.path.join(self._current.root, name)
        with suppress(OSError), open(path, "rb", 0) as file:
            blocks = _blocks(file.fileno(), appended.spans)
            private = is_private(os.fstat(file.fileno()))
            hidden = private or self._is_in_private_folder(path)
            if hidden or size > _SEARCHED_BYTES:
                digest = self._put_blocks(blocks, hidden)
                return StoredFile(name, digest, size, private=private, appended=True)
            if not self._current.holds_secret(data := b"".join(blocks)):
                self.contains_root |= not is_log(name) and self._names_root(data)
                if size <= _INLINE_BYTES:
                    return StoredFile(name, size=size, appended=True, data=data)
                return StoredFile(name, self._store.objects.put(data), size, appended=True)
        return StoredFile(name, appended=True)

    def _put_blocks(self, blocks: Iterable[bytes], private: bool) -> str:
        copy = self._folder / f"snapshot-{os.urandom(6).hex()}"
        if private:
            make_private(copy)
        with open(copy, "wb") as file:
            file.writelines(blocks)
        digest = digest_file(copy)
        self._store.objects.put_file(copy, digest, consume=True, private=private, afresh=True)
        copy.unlink(missing_ok=True)
        return digest

    def _handed_on(self, data: Value) -> Value:
        if data.local_path:
            return self._local(Path(data.local_path), data.codec == DIR)
        return self._source(data.url, data.codec == DIR) if data.url else data

    def _source(self, where: str, is_folder: bool) -> Value:
        if not is_url(where):
            value = self._local(Path(where), is_folder)
            self._note_foreign(Path(where), value)
            return value
        value, read = remote_value(self._store, where, is_folder)
        self.reads.append(read)
        if without_credentials(where) == where:
            return value
        # Its URL can't be stored, so its content is.
        copy = self._folder / os.urandom(4).hex() / value.name
        copy.parent.mkdir()
        self._store.materialise(value, copy)
        return self._local(copy, is_folder)

    def _local(self, path: Path, is_folder: bool) -> Value:
        if not is_folder:
            return self._file(path)
        return replace(self._store.local_files.folder(path, self._file), location="")

    def _note_foreign(self, path: Path, value: Value) -> None:
        """Note as read what the task returned and didn't write, though it never opened it."""
        if any(path.is_relative_to(folder) for folder in self._store.own):
            return
        root = self._current.root
        made = {root / name for name in (*self._footprint.written, *self._footprint.made)}
        files = [path / key for key in value.keys if not key.endswith("/")]
        folders = {path, *(path / each for key in value.keys for each in Path(f"{key}.x").parents)}
        wanted = [(FileContent.name, each) for each in (files if value.codec == DIR else [path])]
        wanted += [(FolderListing.name, each) for each in folders if value.codec == DIR]
        for kind, each in wanted:
            if (each not in made or kind == FolderListing.name) and not self._is_temporary(each):
                subject = str(each.relative_to(root) if each.is_relative_to(root) else each)
                self.reads.append(self._current.read(kind, subject, self._task))

    def _is_temporary(self, path: Path) -> bool:
        """Tell whether the task made it with `tempfile`, which the observers don't report."""
        return (
            path.is_relative_to(tempfile.gettempdir())
            and not path.is_relative_to(self._current.root)
            and path.lstat().st_ctime >= (self._folder / SPEC_FILE).stat().st_ctime
        )

    def _file(self, path: Path) -> Value:
        if path not in self._files:
            require(path, is_folder=False)
            status = path.stat()
            copy = self._folder / f"snapshot-{os.urandom(6).hex()}"
            if private := is_private(status) or self._is_in_private_folder(path):
                make_private(copy)
            clone_file(path, copy)
            digest, size = digest_file(copy), copy.stat().st_size
            if size <= _SEARCHED_BYTES and not (self.contains_root or _is_record(path)):
                self.contains_root = self._names_root(copy.read_bytes())
            self._store.objects.put_file(copy, digest, consume=True, private=private, afresh=True)
            copy.unlink(missing_ok=True)
            executable = bool(status.st_mode & stat.S_IXUSR)
            self._files[path] = trees.file_value(
                path.name, digest, size, object=digest, executable=executable, private=private
            )
        return self._files[path]

    def _is_in_private_folder(self, path: str | Path) -> bool:
        """Tell whether a folder in the project or `output_dir` hides it, as the store must."""
        top = self._outputs if str(path).startswith(f"{self._outputs}/") else self._current.root
        for folder in ancestors(str(path)):
            if not folder.startswith(f"{top}/"):
                break
            if is_private(os.stat(folder)):
                own = self._store.own
                return top is self._outputs or not any(map(Path(folder).is_relative_to, own))
        return False

    def _names_root(self, data: bytes) -> bool:
        return trees.spells_root(data, str(self._current.root))


def _is_record(path: Path) -> bool:
    """Tell whether a library notes in this file where it ran, and never goes by that."""
    return re.search("|".join(all_facts("record_patterns")), str(path)) is not None


def _blocks(fd: int, spans: list[list[int]]) -> Iterator[bytes]:
    for start, end, *written in spans:
        found = 0
        while start < end and (block := os.pread(fd, min(end - start, _SEARCHED_BYTES), start)):
            start, found = start + len(block), crc32(block, found)
            yield block
        if start < end or written not in ([], [found]):
            raise OSError("somebody has rewritten the file since")
