"""The present state of each kind of read, as the text that a record keeps."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from blake3 import blake3

from stepwell.filesystems.territory import holds_only_runs
from stepwell.fingerprint.files import FileDigests
from stepwell.model.reads import ABSENT
from stepwell.observe.hooks.paths import FILE, LINK, UNREADABLE, State, look
from stepwell.observe.scope import UNLISTED, Scope

_SIDECARS = ("-wal", "-shm", "-journal")
_SQLITE = b"SQLite format 3\0"
BESIDE_PYTHON = "<environment>/bin/"  # starts the subject of a program that PATH didn't find


def kind_of(state: State) -> str:
    return ABSENT if state is None else state[0]


def size_of(state: State) -> str:
    return f"{state[1]} bytes" if state is not None and state[0] == FILE else kind_of(state)


def fill_of(state: State) -> str:
    return kind_of(state) if state is None or state[0] != FILE else "some" if state[1] else "none"


def mode_state(path: str) -> str:
    """What a step may want of a file that it didn't write, whatever the umask."""
    mode = os.stat(path).st_mode
    return (
        f"{'executable' if mode & stat.S_IXUSR else 'data'} for {'all' if mode & 0o44 else 'one'}"
    )


def is_log(path: str) -> bool:
    return path.endswith(".log")


def link_state(path: str, scope: Scope) -> str:
    state = look(path, follow=False)
    return "to " + scope.subject(os.readlink(path)) if kind_of(state) == LINK else kind_of(state)


def database_of(path: str) -> str | None:
    """The SQLite database whose housekeeping this is. A new one is empty at first."""
    database = path.rpartition("-")[0]
    if not path.endswith(_SIDECARS) or kind_of(look(database)) != FILE:
        return None
    with suppress(OSError), open(database, "rb") as file:
        if file.read(len(_SQLITE)) in (b"", _SQLITE):
            return database
    return None


def content_state(path: str, files: FileDigests) -> str:
    kind = kind_of(look(path))
    if kind != FILE:
        return kind
    try:
        log = look(path + "-wal")
        return _checkpointed(path, files) if log and log[1] else files.digest(path)
    except OSError:
        return UNREADABLE


def _checkpointed(path: str, files: FileDigests) -> str:
    """The digest that an SQLite database will have once its log has been folded into it."""
    import shutil
    import sqlite3
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, f"{folder}/copy")
        shutil.copyfile(path + "-wal", copy + "-wal")
        try:
            with closing(sqlite3.connect(copy)) as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error:
            return files.digest(path) + files.digest(path + "-wal")
        return files.digest(copy)


def find_program(name: str, folders: Iterable[str]) -> str | None:
    if name.startswith(BESIDE_PYTHON):
        name, folders = name.removeprefix(BESIDE_PYTHON), [os.path.dirname(sys.executable)]
    found = [path for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
    return next((path for path in found if os.access(path, os.X_OK)), found[0] if found else None)


def program_state(path: str | None, files: FileDigests) -> str:
    """By content and not by place, so that another machine with the same program agrees."""
    if path is None:
        return ABSENT
    if os.path.dirname(path) == os.path.dirname(sys.executable):
        if os.path.samefile(path, sys.executable):
            return "this interpreter"
        with open(path, "rb") as file:
            if file.read(2) == b"#!":  # an installed script names its environment's path
                script = file.read().replace(os.fsencode(sys.prefix), b"")
                return blake3(script).hexdigest()
    return content_state(path, files)


def visible(folder: str, names: Iterable[str], scope: Scope) -> set[str]:
    """A listing without what Python, SQLite and Stepwell itself leave lying about."""
    if scope.runs_folder(folder) == folder and holds_only_runs(Path(folder)):
        return set()
    hidden = (*scope.own, scope.wandb)
    return {
        name
        for name in set(names) - UNLISTED
        if not (name.endswith(_SIDECARS) and database_of(f"{folder}/{name}"))
        and f"{folder}/{name.rstrip('/')}/" not in hidden
    }


def matching(names: Iterable[str], pattern: str) -> set[str]:
    if pattern == "**":
        return {name for name in names if name.endswith("/")}
    # A file system may ignore case, but `[!A]` matches less if it does.
    return {
        name
        for name in names
        if fnmatchcase(bare := name.rstrip("/"), pattern)
        or fnmatchcase(bare.lower(), pattern.lower())
    }


def listing_state(names: Iterable[str]) -> str:
    return blake3(os.fsencode("\0".join(sorted(names)))).hexdigest()
