"""These hooks notice which bytes of a file a task appends, as others may append meanwhile."""

from __future__ import annotations

import builtins
import fcntl
import io
import os
import weakref
from binascii import crc32
from typing import Any

from .files import can_open_directly, open_directly
from .journal import Event, Op
from .patches import Hooked, Patches
from .paths import is_noise
from .recorder import absolute, caller, recorder

_MARKED_ENCODINGS = ("utf8sig", "utf16", "utf32")  # They begin an empty file with a mark.
_DIRECT_MODES = frozenset({"r", "rb", "rt", "a", "ab", "at"})
_CHUNK_BYTES = 1 << 20
# These uses of a descriptor write nothing.
_HARMLESS = frozenset({"fsync", "fdatasync", "flock", "lockf"})

# This process has opened these file objects to append.
opened: weakref.WeakSet[Any] = weakref.WeakSet()
# The task has written these spans of each file. Its children report each write at once.
_spans: dict[str, list[list[int]]] = {}
_task_pid = 0


def install(patches: Patches) -> None:
    hooked = _TappingOpen(io.open, _opened)
    patches.replace(builtins, "open", hooked)
    patches.replace(io, "open", hooked)


def start_afresh() -> None:
    """Forget what the task before this one has appended."""
    global _task_pid
    _task_pid = os.getpid()
    _spans.clear()


def continue_in_copy() -> None:
    """Make this fork the process that reports the task's spans."""
    global _task_pid
    _task_pid = os.getpid()


def events() -> list[Event]:
    """Return the events for all that the task has appended."""
    return [(Op.WROTE, path, spans) for path, spans in _spans.items()]


class _TappingOpen(Hooked):
    """This stands in for `open`, and puts a `Tap` on each file that is opened to append."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        is_plain = type(mode) is str and mode in _DIRECT_MODES and len(args) < 8
        if is_plain and kwargs.get("opener") is None and can_open_directly():
            kwargs["opener"] = open_directly
        file = self.__wrapped__(*args, **kwargs)
        if "a" in mode and "+" not in mode and recorder.listening():
            recorder.run(self._before, file)
        return file


def _opened(file: Any) -> None:
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if isinstance(raw.name, int) or is_noise(path := absolute(raw.name)) or not raw.seekable():
        return
    recorder.emit(Op.TAPPED, path)
    _spans.setdefault(path, [])
    opened.add(file)
    keep_lines_whole(file)
    Tap(raw, path)
    if "".join(filter(str.isalnum, getattr(file, "encoding", ""))).lower() in _MARKED_ENCODINGS:
        raw.tell()


def keep_lines_whole(file: Any) -> None:
    """Delay a text file's writes, as another task's lines could follow a half-written line."""
    if type(file) is io.TextIOWrapper:
        file._CHUNK_SIZE = _CHUNK_BYTES  # type: ignore[attr-defined]


class Tap:
    """A tap takes over the methods of a raw file, and notes where each write has landed.

    The file must have `O_APPEND` set. With `lent`, that is Stepwell's doing, and not the user's.
    """

    def __init__(self, raw: io.FileIO, path: str, lent: bool = False) -> None:
        self._raw = weakref.ref(raw)  # A cycle would keep an unbuffered file open.
        self._number = raw.fileno()
        self._path = path
        self._lent = lent
        for name in ("write", "tell", "seek", "truncate", "fileno"):
            setattr(raw, name, getattr(self, name))

    @property
    def _fd(self) -> int:
        raw = self._raw()  # The garbage collector clears the reference before the last flush.
        if raw is not None and raw.closed:
            raise ValueError("I/O operation on closed file")
        return self._number

    def write(self, data: Any) -> int:
        if not recorder.listening():
            return os.write(self._fd, data)
        if self._path not in _spans:
            _spans[self._path] = []
            self._note(Op.APPEND)
            recorder.emit(Op.TAPPED, self._path)
        count = os.write(self._fd, data)
        end = os.lseek(self._fd, 0, os.SEEK_CUR)
        spans = _spans[self._path]
        if os.getpid() != _task_pid:
            recorder.emit(Op.WROTE, self._path, [[end - count, end, crc32(data)]])
        elif spans and (last := spans[-1])[1] == end - count:
            last[1:] = end, crc32(data, last[2])
        else:
            spans.append([end - count, end, crc32(data)])
        return count

    def tell(self) -> int:
        recorder.emit(Op.TELL, self._path)
        return os.lseek(self._fd, 0, os.SEEK_CUR)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = os.lseek(self._fd, offset, whence)
        if self._lent and (offset or whence == os.SEEK_SET):
            set_appending(self._fd, False)
            self._note(Op.UPDATE)
        return position

    def truncate(self, size: int | None = None) -> int:
        self._note(Op.CREATE if size == 0 else Op.UPDATE)
        size = os.lseek(self._fd, 0, os.SEEK_CUR) if size is None else size
        os.ftruncate(self._fd, size)
        return size

    def fileno(self) -> int:
        """Count this as one more opening, since whoever has the number can write unseen."""
        number = self._fd
        frame = caller()
        if frame is None or _HARMLESS.isdisjoint(frame.f_code.co_names):
            self._note(Op.APPEND)
        return number

    def _note(self, op: str) -> None:
        if recorder.listening():
            with recorder:
                recorder.paths.note(op, self._path)


def set_appending(fd: int, appending: bool) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_APPEND
    fcntl.fcntl(fd, fcntl.F_SETFL, flags | (os.O_APPEND if appending else 0))
