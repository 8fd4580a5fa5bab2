"""Listing the files of this machine that match a pattern."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stepwell.filesystems.locate import local_path
from stepwell.filesystems.patterns import Pattern, Position
from stepwell.model.errors import StorageError, UsageError

_FolderId = tuple[int, int]


def list_local(pattern: Pattern, base: Path, skip: Collection[Path] = ()) -> list[Path]:
    """Absolute paths of the matching files, in a bucket's order, without the `skip` folders."""
    pattern, folder = local_folder(pattern, base)
    with _listing_errors():
        if folder.is_file():
            return [folder] if pattern.matches(folder.name) else []
        closed = set(filter(None, map(_folder_id, [folder, *skip])))
        found = sorted(_walk(str(folder), pattern.start, closed), key=os.fsencode)
    return [path for path in map(Path, found) if path not in skip]


def select_local(
    folder: Path, starts: Sequence[str], wanted: Callable[[str], object]
) -> dict[str, Path]:
    """By relative path: the wanted files whose relative paths have one of the starts."""
    local_folder(Pattern(str(folder), literal=True), folder)
    top = folder / os.path.commonprefix([*starts]).rpartition("/")[0]  # noqa: RUF071
    paths = list_local(Pattern(str(top), literal=True), folder) if top.is_dir() else []
    named = ((str(path.relative_to(folder)), path) for path in paths)
    return {name: path for name, path in named if name.startswith((*starts,)) and wanted(name)}


def local_folder(pattern: Pattern, base: Path) -> tuple[Pattern, Path]:
    """The pattern as this disk reads it, and the folder it starts from, or the file it names."""
    pattern = pattern.settled(lambda where: os.path.exists(local_path(where, base)))
    folder = local_path(pattern.folder, base)
    with _listing_errors():
        if _folder_id(folder) or (pattern.may_name_a_file and folder.is_file()):
            return pattern, folder
    raise UsageError(
        f"{folder} isn't a folder." if os.path.exists(folder) else f"There is no folder {folder}.",
        f"Check the path {pattern.where!r}. A relative one starts at {base}.",
    )


@contextmanager
def _listing_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Can't list {error.filename}: {error.strerror}.",
            "Make it readable, or leave it out with exclude=.",
        ) from error


def _walk(top: str, start: Position, closed: set[_FolderId]) -> Iterator[str]:
    # A folder is closed to the walk beneath itself, which is what ends a loop of links.
    pending = [(top, start, closed)]
    while pending:
        folder, position, closed = pending.pop()
        names = position.only_subfolders()
        if names is None:
            files, names = _entries(folder)
            yield from (os.path.join(folder, name) for name in files if position.takes(name))
        for name in names:
            path = os.path.join(folder, name)
            inside = position.enter(name)
            if inside and (identity := _folder_id(path)) and identity not in closed:
                pending.append((path, inside, closed | {identity}))


def _entries(folder: str) -> tuple[list[str], set[str]]:
    """Names of the files and of the subfolders. Broken links, pipes and sockets are neither."""
    files, folders = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and not os.path.exists(entry):
                continue
            if entry.is_file():
                files.append(entry.name)
            elif entry.is_dir():
                folders.add(entry.name)
    return files, folders


def _folder_id(path: str | Path) -> _FolderId | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None
