"""Turns calls on paths into events. Both observers call this just before the call happens."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
from collections.abc import Callable

# Bound now, so that they are the originals whatever is hooked later.
from os import lstat as _lstat
from os import readlink as _readlink
from os import stat as _stat
from typing import Any

from .journal import Op, raise_if_signalled
from .places import is_noise

State = tuple[str, int, int, int, int] | None  # type, size, mtime, ctime, inode
Emit = Callable[[str, str, Any], None]

FILE, FOLDER, LINK, SPECIAL, UNREADABLE = "file", "folder", "link", "special", "unreadable"
_TYPES = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_NO_CONTENT = os.O_DIRECTORY | getattr(os, "O_PATH", 0)


def look(path: str, follow: bool = True) -> State:
    """The state of a path, or None if there is nothing."""
    try:
        found = _stat(path) if follow else _lstat(path)
    except InterruptedError:  # possible on FUSE
        return look(path, follow)
    except PermissionError:
        return UNREADABLE, 0, 0, 0, 0
    except OSError as error:
        raise_if_signalled(error)
        return None
    except ValueError:
        return None
    return state_of(found)


def state_of(found: os.stat_result) -> State:
    kind = _TYPES.get(stat.S_IFMT(found.st_mode), SPECIAL)
    return kind, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def names_in(folder: str) -> list[str] | None:
    """The entries of a folder, those of folders ending in a slash."""
    try:
        with os.scandir(folder) as entries:
            return [entry.name + "/" * _is_folder(entry) for entry in entries]
    except OSError as error:
        raise_if_signalled(error)
        return None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        raise_if_signalled(error)
        return False


def tidy(path: str) -> str:
    """An absolute path without `.`, `..` and doubled slashes, still through the same links."""
    if "/." not in path and "//" not in path and not path.endswith("/"):
        return path
    done = ""
    for part in path.split("/"):
        if part == "..":
            state = look(done, follow=False)
            if state and state[0] == LINK:
                done = os.path.realpath(done)
            done = done.rpartition("/")[0]
        elif part not in ("", "."):
            done += "/" + part
    return done or "/"


def path_of(fd: int) -> str | None:
    """Where one of this process's descriptors was opened."""
    try:
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        path = _readlink(f"/proc/self/fd/{fd}")
    except OSError as error:
        raise_if_signalled(error)
        return None
    return path if path.startswith("/") and not path.endswith(" (deleted)") else None


def open_op(flags: int) -> str:
    access = flags & os.O_ACCMODE
    if flags & _NO_CONTENT:
        return Op.LOOK
    if flags & os.O_TRUNC or (flags & os.O_CREAT and flags & os.O_EXCL):
        return Op.CREATE
    if access == os.O_WRONLY:
        return Op.APPEND if flags & os.O_APPEND else Op.CREATE
    return Op.UPDATE if access == os.O_RDWR or flags & os.O_CREAT else Op.READ


class PathEvents:
    """Takes absolute, tidy paths."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit

    def note(self, op: str, path: str, follow: bool = True) -> State:
        if is_noise(path):
            return None
        state = look(path, follow)
        self._emit(op, path, state)
        return state

    def opened(self, path: str, flags: int) -> State:
        op = open_op(flags)
        if op == Op.READ and "/__pycache__/" in path and path.endswith(".pyc"):
            # Bytecode that is loaded outside any tracked import stands for its source.
            folder, _, name = path.rpartition("/__pycache__/")
            path = f"{folder}/{name.partition('.')[0]}.py"
        if is_noise(path):
            return None
        state = look(path)
        if state and (state[0] == FOLDER or (op == Op.CREATE and flags & os.O_EXCL)):
            op = Op.LOOK  # no content is reached
        elif state is None and op in (Op.CREATE, Op.APPEND) and not look(os.path.dirname(path)):
            op, path = Op.READ, os.path.dirname(path)  # the call will fail for want of this
        elif op == Op.CREATE and flags & os.O_EXCL:
            self._emit(Op.LOOK, path, None)  # it would have failed had anything been there
        elif op == Op.CREATE and not flags & os.O_TRUNC:
            self._emit(Op.TOUCH, path, None)
        self._emit(op, path, state)
        return state

    def listed(self, folder: str) -> None:
        if is_noise(folder):
            return
        names = names_in(folder)
        if names is None:
            self.note(Op.LOOK, folder)
        else:
            self._emit(Op.LIST, folder, names)

    def entered(self, folder: str) -> None:
        """Later paths start at the folder's real name, so the links on the way are reads."""
        self.note(Op.LOOK, folder)
        while folder != "/" and os.path.realpath(folder) != folder:
            self.note(Op.LSTAT, folder, follow=False)
            folder = os.path.dirname(folder)

    def removed(self, path: str) -> None:
        self.note(Op.REMOVE, path, follow=False)

    def clearing(self, folder: str) -> None:
        state = None if is_noise(folder) else look(folder, follow=False)
        if not is_noise(folder) and (state is None or state[0] == FOLDER):
            self._emit(Op.CLEAR, folder, state)

    def renamed(self, source: str, target: str) -> None:
        state = look(source, follow=False)
        if state is None:
            self.note(Op.READ, source)
        elif state[0] == LINK:
            self.removed(source)
            self.symlinked(_readlink(source), target, replace=True)
        else:
            self.note(Op.READ, source)
            if state[0] == FOLDER:
                self.listed(source)
            self.removed(source)
            self.note(Op.ARRIVE if state[0] == FOLDER else Op.CREATE, target, follow=False)

    def hardlinked(self, source: str, target: str) -> None:
        self.note(Op.HARDLINK, source)
        self.note(Op.LOOK if look(target, follow=False) else Op.CREATE, target)

    def symlinked(self, target: str, link: str, replace: bool = False) -> None:
        if not replace and look(link, follow=False):
            self.note(Op.LSTAT, link, follow=False)  # the call will fail
        elif not is_noise(link):
            if not replace:
                self._emit(Op.LOOK, link, None)
            self.note(Op.CREATE, link, follow=False)
            self._emit(Op.SYMLINK, link, tidy(os.path.join(os.path.dirname(link), target)))
