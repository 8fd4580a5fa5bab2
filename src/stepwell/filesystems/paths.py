"""This module makes paths from what users and stores say, and finds Stepwell's own in a store.

The user may keep data in a store's folder, so not all of that folder is Stepwell's own.
"""

import os
import re
from pathlib import Path

from stepwell.model.errors import StorageError
from stepwell.model.urls import scheme_of

INTERNAL = "_store"
IGNORE_FILE, IGNORE_ALL = ".gitignore", b"*\n"
_DEFAULT_TOP = "runs"
_DEEPEST = 4  # A layout has at most this many levels above a run's folders.


def local_path(where: str, base: Path) -> Path:
    """Make an absolute path from a file:// URL, or from a path that may start with `~`."""
    if scheme_of(where) == "file":
        from urllib.parse import unquote

        path = where.partition("://")[2]
        if path.startswith("localhost/"):
            path = path.removeprefix("localhost")
        where = unquote(path, errors="surrogateescape")
    return base.absolute() / os.path.expanduser(where)


def inside(folder: Path, relative: str) -> Path:
    """Give the path of a stored or remote name within a folder, and make its subfolders."""
    if any(part in ("", ".", "..") for part in relative.removesuffix("/").split("/")):
        raise StorageError(
            f"the name {relative!r} can't be a path within a folder",
            "Rename it so that it has no `..`, `.` or doubled slash, or use sw.files.",
        )
    target = folder / relative
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def own_paths(store: Path) -> list[Path]:
    """Give the store's records, and each folder that holds step folders and nothing else."""
    names, run_ids = _names_in(store), _run_ids(store)
    own = [store / INTERNAL]
    if (ignore_file := store / IGNORE_FILE).is_file():
        own += [ignore_file] if ignore_file.stat().st_size == len(IGNORE_ALL) else []
    if _DEFAULT_TOP not in names:
        own.append(store / _DEFAULT_TOP)
    for name in names:
        runs = None if name == INTERNAL else _count_runs(store / name, run_ids, _DEEPEST)
        # An empty folder may be waiting for the user's data.
        if runs or (runs == 0 and name == _DEFAULT_TOP):
            own.append(store / name)
    return own


def holds_only_runs(folder: Path) -> bool:
    """Check one of `own_paths` again, since a step may have put data there."""
    return _count_runs(folder, _run_ids(folder.parent), _DEEPEST) is not None


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _run_ids(store: Path) -> set[str]:
    return {name.partition("-")[2] for name in _names_in(store / INTERNAL / "journals")} - {""}


def _count_runs(path: Path | os.DirEntry[str], run_ids: set[str], depth: int) -> int | None:
    """Count the run folders at or under a path. Return None if it holds anything else."""
    total = 0
    try:
        if depth < 0 or not path.is_dir():
            return None
        if path.name in run_ids or not run_ids.isdisjoint(re.split("[^0-9a-f]+", path.name)):
            return 1
        with os.scandir(path) as listing:
            for each in listing:
                if (count := _count_runs(each, run_ids, depth - 1)) is None:
                    return None
                total += count
    except OSError:
        return None
    return total
