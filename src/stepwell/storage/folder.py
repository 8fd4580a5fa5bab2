"""A volume in a folder. Writes are renames, so no locks are needed, on NFS either."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stepwell.model.errors import StorageError

_FICLONE = 0x40049409
_NOT_THERE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
PARTIAL_SUFFIX = ".partial"
_SMALL_BYTES = 1 << 16


def clone_file(source: str | Path, target: str | Path) -> None:
    """Copy a file, sharing its blocks where the file system can."""
    if sys.platform == "linux":
        with open(source, "rb") as reader, open(target, "wb") as writer, suppress(OSError):
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return
    shutil.copyfile(source, target)


def append_to(path: Path, data: bytes) -> None:
    try:
        try:
            _write(path, data, os.O_APPEND)
        except FileNotFoundError:
            _make_folder(os.path.dirname(path))
            _write(path, data, os.O_APPEND)
    except OSError as error:
        raise _fault("write", str(path), error) from error


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path)  # nearly always enough
    except OSError:
        os.makedirs(path, exist_ok=True)


def _fault(verb: str, path: str, error: OSError) -> StorageError:
    return StorageError(
        f"can't {verb} {path}: {error.strerror or error}",
        "Check the folder's permissions and free space, or name another with --store.",
    )


def _write(path: str | Path, data: bytes, flag: int = os.O_TRUNC) -> None:
    """With no file object, which would cost a map's item as much as the writing does."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flag, 0o666)
    try:
        view = memoryview(data)
        while view:
            view = view[os.write(descriptor, view) :]
    finally:
        os.close(descriptor)


def _read(path: str, start: int, length: int | None) -> bytes:
    """Most records are small, and a file object would cost more than reading them does."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, _SMALL_BYTES if length is None else length, start)
        if len(data) == length or not os.pread(descriptor, 1, start + len(data)):
            return data
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(start)
            return file.read(length)
    finally:
        os.close(descriptor)


class FolderVolume:
    def __init__(self, path: Path) -> None:
        self._root = str(path)

    def url(self, key: str = "") -> str:
        return f"{self._root}/{key}" if key else self._root

    def local_path(self, key: str) -> Path:
        return Path(self.url(key))

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        try:
            return _read(self.url(key), start, length)
        except _NOT_THERE:
            return None
        except OSError as error:
            raise _fault("read", self.url(key), error) from error

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self.get(key) for key in keys]

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return [self._size(key) for key in keys]

    def put(self, key: str, data: bytes) -> None:
        self._place(key, lambda partial: _write(partial, data))

    def put_many(self, entries: Sequence[tuple[str, bytes]]) -> None:
        for key, data in entries:
            self.put(key, data)

    def create(self, key: str, data: bytes) -> bytes:
        def link(partial: str, path: str) -> None:
            try:
                os.link(partial, path)
            except OSError:
                # Either we lost the race, or this file system has no hard links.
                if not os.path.exists(path):
                    os.replace(partial, path)
            with suppress(FileNotFoundError):
                os.unlink(partial)

        self._place(key, lambda partial: _write(partial, data), link)
        return self.get(key) or b""

    def upload(self, key: str, source: Path, *, consume: bool = False) -> None:
        def fill(partial: str) -> None:
            if consume:
                with suppress(OSError):
                    os.rename(source, partial)
                    return
            clone_file(source, partial)

        self._place(key, fill)

    def download(self, key: str, target: Path) -> bool:
        if self._size(key) is None:
            return False
        try:
            clone_file(self.url(key), target)
        except OSError as error:
            raise _fault("copy", self.url(key), error) from error
        return True

    def copy(self, source_key: str, target_key: str) -> None:
        self.upload(target_key, self.local_path(source_key))

    def children(self, prefix: str) -> list[str]:
        try:
            names = os.listdir(self.url(prefix))
        except _NOT_THERE:
            return []
        except OSError as error:
            raise _fault("list", self.url(prefix), error) from error
        return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX))

    def walk(self, prefix: str) -> dict[str, int]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, _NOT_THERE):
                raise _fault("list", str(error.filename), error) from error

        found = os.walk(self.url(prefix), onerror=refuse)
        keys = [f"{top}/{name}"[len(self._root) + 1 :] for top, _, names in found for name in names]
        return {key: size for key in keys if (size := self._size(key)) is not None}

    def move(self, source_key: str, target_key: str) -> None:
        target = self.local_path(target_key)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                os.replace(self.url(source_key), target)
        except OSError as error:
            raise _fault("move", self.url(source_key), error) from error

    def remove_tree(self, prefix: str) -> None:
        for key in self.walk(prefix):
            self.delete(key)
        shutil.rmtree(self.url(prefix), ignore_errors=True)

    def delete(self, key: str) -> None:
        try:
            self.local_path(key).unlink(missing_ok=True)
        except OSError as error:
            raise _fault("delete", self.url(key), error) from error

    def _size(self, key: str) -> int | None:
        try:
            return os.stat(self.url(key)).st_size
        except _NOT_THERE:
            return None
        except OSError as error:
            raise _fault("read", self.url(key), error) from error

    def _place(
        self, key: str, fill: Callable[[str], None], finish: Callable[[str, str], None] = os.replace
    ) -> None:
        path = self.url(key)
        folder = path.rpartition("/")[0]
        partial = f"{folder}/.{os.urandom(8).hex()}{PARTIAL_SUFFIX}"
        try:
            try:
                fill(partial)
            except FileNotFoundError:
                _make_folder(folder)
                fill(partial)
            finish(partial, path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(partial)
            raise _fault("write", self.url(key), error) from error
