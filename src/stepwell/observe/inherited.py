"""Descriptors that were opened before the task began, as by a module at import."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Collection

from stepwell.observe import open_writers
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.paths import path_of
from stepwell.observe.hooks.processes import describe_address
from stepwell.observe.hooks.recorder import recorder


def reopen_inherited(keep: Collection[int]) -> None:
    """Give each inherited file its own offset, so that one task's reading can't move another's.

    Files that are written at their end are appended to, so that tasks keep each other's lines.
    Those that only native code writes keep the shared offset, for the same reason.
    """
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd not in keep:
            with contextlib.suppress(OSError):  # such as the descriptor of that very listing
                _reopen(fd)
    open_writers.tap()


def _reopen(fd: int) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    shares_offset = flags & os.O_ACCMODE == os.O_WRONLY and not flags & os.O_APPEND
    if shares_offset or not stat.S_ISREG(os.fstat(fd).st_mode):
        return
    # The link in /proc leads to the same file even if that has been replaced or deleted.
    link = f"/proc/self/fd/{fd}"
    path = link if os.path.exists(link) else path_of(fd)
    fresh = os.open(path or link, flags & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK))
    try:
        if os.path.sameopenfile(fd, fresh):
            os.lseek(fresh, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(fresh, fd, inheritable=os.get_inheritable(fd))
    finally:
        os.close(fresh)


def note_inherited(fd: int) -> None:
    """Count a descriptor that the step's code can reach as if the step had opened it."""
    try:
        found, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
    except OSError:
        return
    if stat.S_ISSOCK(found.st_mode):
        recorder.emit(Op.UNCHECKABLE, _peer(fd), "connection")
    elif stat.S_ISREG(found.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
        path = path_of(fd)
        if path is not None:
            recorder.paths.opened(path, flags & os.O_ACCMODE)
        else:
            recorder.emit(Op.UNCHECKABLE, f"descriptor {fd}", "path")


def _peer(fd: int) -> str:
    from _socket import socket

    borrowed = socket(fileno=fd)
    try:
        return describe_address(borrowed.getpeername())
    except (OSError, ValueError):
        return "a socket opened at import"
    finally:
        borrowed.detach()
