"""Files and folders of this machine as values."""

import os
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from stepwell.filesystems.territory import IGNORE_FILE, INTERNAL, own_paths
from stepwell.fingerprint.files import FileDigests, signature
from stepwell.model.errors import StorageError, UsageError
from stepwell.model.names import did_you_mean
from stepwell.model.values import DIR, Value
from stepwell.store import trees

_NEVER_DATA = ("__pycache__", ".stepwell")


def version_of(status: os.stat_result) -> str:
    """Leave out the ctime of a step folder's shared file, which each reused run moves."""
    size, mtime, ctime, *place = signature(status)
    is_shared = status.st_nlink > 1 and not status.st_mode & stat.S_IWUSR
    return "-".join(map(str, (size, mtime, 0 if is_shared else ctime, *place)))


def require(path: Path, is_folder: bool) -> None:
    if not os.path.exists(path):
        noun = "folder" if is_folder else "file"
        raise UsageError(f"there is no {noun} {path}", _where_to_look(path))
    if path.is_dir() and not is_folder:
        raise UsageError(f"{path} is a folder", "Use sw.Dir for a folder.")
    if is_folder and not path.is_dir():
        raise UsageError(f"{path} is a file", "Use sw.File for a file.")


class LocalFiles:
    """`skip` lists our own folders, which are no part of a folder that happens to hold them."""

    def __init__(self, digests: FileDigests, skip: Collection[Path]) -> None:
        self._digests = digests
        self.skip = skip

    def file(self, path: Path) -> Value:
        try:
            status = path.stat()
            content = self._digests.digest(path)
        except OSError as error:
            require(path, is_folder=False)
            raise _unreadable(error) from error
        return trees.file_value(
            path.name,
            content,
            status.st_size,
            location=str(path),
            version=version_of(status),
            executable=bool(status.st_mode & stat.S_IXUSR),
        )

    def folder(self, path: Path, file: Callable[[Path], Value] | None = None) -> Value:
        require(path, is_folder=True)
        try:
            entries = [
                (
                    key,
                    trees.empty_folder() if key.endswith("/") else (file or self.file)(path / key),
                )
                for key in self._keys(path)
            ]
        except OSError as error:
            raise _unreadable(error) from error
        return trees.folder_value(path.name, entries, str(path))

    def is_unchanged(self, value: Value) -> bool:
        """Whether nothing has touched the data since the value was made, not even for a moment."""
        try:
            if value.codec != DIR:
                return version_of(os.stat(value.location)) == value.version
            files = (part for part in value.parts if part.location)
            return self._keys(Path(value.location)) == value.keys and all(
                map(self.is_unchanged, files)
            )
        except OSError:
            return False

    def _keys(self, top: Path) -> list[str]:
        """Relative paths in a bucket's order. An empty folder's ends with a slash."""
        closed = {os.path.realpath(path) for path in (top, *self.skip)}
        return sorted(_walk(str(top), "", closed), key=os.fsencode)


def _walk(folder: str, prefix: str, closed: set[str]) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in _NEVER_DATA]
    if prefix and not entries:
        yield prefix
    if any(each.name == INTERNAL and os.path.realpath(each) in closed for each in entries):
        # With some layouts, this run has added a folder since the store was opened.
        closed = closed | {os.path.realpath(path) for path in own_paths(Path(folder))}
    for entry in entries:
        if entry.is_file():
            if entry.name != IGNORE_FILE or os.path.realpath(entry.path) not in closed:
                yield prefix + entry.name
        elif entry.is_dir() and (real := os.path.realpath(entry.path)) not in closed:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", closed | {real})


def _unreadable(error: OSError) -> StorageError:
    return StorageError(
        f"can't read {error.filename}: {error.strerror}", "It must be a regular, readable file."
    )


def _where_to_look(path: Path) -> str:
    siblings = os.listdir(path.parent) if os.access(f"{path.parent}/", os.R_OK) else []
    return f"{did_you_mean(path.name, siblings)} Relative paths start at the project root.".lstrip()
