"""Notices calls that open, make and remove files."""

from __future__ import annotations

import fcntl
import os
import sys
from contextlib import suppress
from typing import Any

from .journal import Op
from .patches import Patches
from .paths import FILE, look
from .recorder import Handlers, absolute, caller, module_of, recorder

_ACCESS_READ, _ACCESS_COPY = 1, 3  # as in `mmap`


def install_untraced(patches: Patches) -> None:
    patches.precede(os, "readlink", _readlink)
    patches.precede(os, "open", _os_open)

    def rebind(glob: Any) -> None:  # in Python 3.13.0 it holds on to the original
        if hasattr(getattr(glob, "_StringGlobber", None), "lstat"):
            patches.replace(glob._StringGlobber, "lstat", staticmethod(os.lstat))

    patches.once_imported("glob", rebind)


def _readlink(path: Any, *, dir_fd: int | None = None) -> None:
    recorder.paths.note(Op.LSTAT, absolute(path, dir_fd), follow=False)


def _os_open(path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
    recorder.paths.opened(absolute(path, dir_fd), flags)


def _open(path: Any, mode: str | None, flags: int) -> None:
    # The event of `os.open` has no mode. It lacks `dir_fd` too, so that has a hook of its own.
    if not isinstance(path, int) and mode is not None:
        recorder.paths.opened(absolute(path), flags)


def _touch(path: Any, times: object, ns: object, dir_fd: int) -> None:
    """`Path.touch` doesn't open a marker file that is already there."""
    name = absolute(path, dir_fd)
    with recorder:
        state = look(name)
        if state and state[:2] == (FILE, 0):
            recorder.paths.opened(name, os.O_WRONLY)
        elif state and state[0] == FILE:
            recorder.paths.note(Op.LOOK, name)


def _temporary(path: Any) -> None:
    name = absolute(path)
    folder = sys.modules["tempfile"].tempdir
    if folder is not None and os.path.dirname(name) == absolute(folder):
        recorder.emit(Op.TEMPORARY, name)


def _database(name: Any) -> None:
    path = os.fsdecode(name)
    if path.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        address = urlsplit(path)
        path = "" if "mode=memory" in address.query else unquote(address.path)
    if path not in ("", ":memory:"):
        recorder.paths.note(Op.UPDATE, absolute(path))
        recorder.paths.note(Op.UPDATE, absolute(path + "-wal"))


def _library(name: Any) -> None:
    if name is not None and "/" in os.fsdecode(name):
        recorder.paths.note(Op.READ, absolute(name))


def _truncate(path: Any, size: int) -> None:
    if not isinstance(path, int):  # else it was noted when opened
        recorder.paths.note(Op.UPDATE, absolute(path))


def _remove(path: Any, dir_fd: int) -> None:
    recorder.paths.removed(absolute(path, dir_fd))


def _remove_tree(path: Any, dir_fd: int | None) -> None:
    frame = caller()
    if frame and module_of(frame.f_back) != "tempfile":
        with recorder:
            recorder.paths.clearing(absolute(path, dir_fd))


def _mapped(fd: int, _: int, access: int, *__: object) -> None:
    """Touch a file on tmpfs, which keeps its times when it is written through a map."""
    if fd < 0 or access in (_ACCESS_READ, _ACCESS_COPY) or sys.platform != "linux":
        return
    with recorder, suppress(OSError), open("/proc/self/mountinfo") as mounts:
        device = os.fstat(fd).st_dev
        name = f" {os.major(device)}:{os.minor(device)} "
        is_writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        if is_writable and any(name in line and " - tmpfs " in line for line in mounts):
            os.utime(fd)


AUDITS: Handlers = {
    "shutil.rmtree": _remove_tree,
    "os.utime": _touch,
    "mmap.__new__": _mapped,
    "tempfile.mkstemp": _temporary,
    "tempfile.mkdtemp": _temporary,
}
UNTRACED_AUDITS: Handlers = {
    "open": _open,
    "os.remove": _remove,
    "os.rmdir": _remove,
    "os.chdir": lambda path: recorder.paths.entered(absolute(path)),
    "os.mkdir": lambda path, _, fd: recorder.paths.note(Op.MKDIR, absolute(path, fd)),
    "os.chmod": lambda path, _, fd: recorder.paths.note(Op.CHMOD, absolute(path, fd)),
    "os.truncate": _truncate,
    "os.rename": lambda a, b, at, to: recorder.paths.renamed(absolute(a, at), absolute(b, to)),
    "os.link": lambda a, b, at, to: recorder.paths.hardlinked(absolute(a, at), absolute(b, to)),
    "os.symlink": lambda a, b, to: recorder.paths.symlinked(os.fsdecode(a), absolute(b, to)),
    "sqlite3.connect": _database,
    "ctypes.dlopen": _library,
}
