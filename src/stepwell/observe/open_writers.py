"""This module shares the files and log handlers that were opened before the tasks began.

Each task's process gets a copy of what the project opened for writing at import. So that every line
is written once, the buffers are empty when a process is forked, all processes append, and each task
flushes what it has added.
"""

import atexit
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Queue
from types import FunctionType
from typing import Any, cast

from stepwell.libraries import exact_traits
from stepwell.observe.hooks import appends
from stepwell.observe.hooks.patches import Instead, Patches
from stepwell.observe.hooks.paths import is_noise, is_users_code, path_of

_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_LISTENER_SECONDS = 0.5  # A record gets only this long, as its `QueueListener` may have stopped.

begun: set[str] = set()  # The project has emptied or removed these paths in this process.
created: set[str] = set()  # Its import has made these files by appending.
_flushes: list[Callable[[], object]] = []  # The project wants these called at exit.
_buffers: list[Any] = []
_compressors: list[Any] = []
# Each shared file comes with its path, and with whether Stepwell has made it append.
_files: list[tuple[io.FileIO, str, bool]] = []
_to_finish: weakref.WeakSet[Any] = weakref.WeakSet()

_COMPRESSORS = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile"}


@atexit.register
def _finish_compressors() -> None:
    """Close the compressors, as Python's teardown could cut a last member short."""
    flush_buffers(buffers_among(_to_finish))
    for compressor in compressors_among(_to_finish):
        compressor.close()


def note_flushes(patches: Patches) -> None:
    """Notice each `flush` method that is given to `atexit`, to call it for every task too."""

    def register(call: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", "") == "flush" and not (args or kwargs):
            _flushes.append(function)
        return call(function, *args, **kwargs)

    patches.precede(atexit, "register", register, Instead)


def exit_handlers() -> list[FunctionType]:
    """List the project's functions that `atexit` holds. They run in the driver alone."""
    found = []

    class Witness:
        """`atexit` lists nothing, but it compares each handler with the one to take out."""

        def __eq__(self, handler: Any) -> bool:
            # Compiled code makes functions without any globals, as DuckDB does.
            is_python = isinstance(handler, FunctionType) and bool(handler.__globals__)
            if is_python and is_users_code(handler.__code__.co_filename):
                found.append(handler)
            return False

    atexit.unregister(cast(Any, Witness()))
    return found


def writable_files() -> dict[int, str]:
    """Return the paths of the regular files that are open for writing, by descriptor."""
    found = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The descriptor of that very listing is closed.
            writes = fd > 2 and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            path = writes and stat.S_ISREG(os.fstat(fd).st_mode) and path_of(fd)
            if path and not is_noise(path):
                found[fd] = path
    return found


def untapped(files: dict[int, str]) -> list[str]:
    """Return those paths that are open for reading too, as a database is, and have no tap."""
    tapped = {path for _, path, _ in _files}
    modes = {fd: fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE for fd in files}
    return [path for fd, path in files.items() if modes[fd] == os.O_RDWR and path not in tapped]


def lend() -> None:
    """Make what is open fit to be shared. Call it before a fork, and `take_back` after the run."""
    lent = {raw for raw, _, is_lent in _files if is_lent}
    _files.clear()
    for handler in _log_handlers():
        # With `delay=True`, each task would open the file, and empty it.
        if vars(handler).get("delay") and handler.stream is None and "w" in handler.mode:
            with suppress(OSError):
                handler.stream = handler._open()
    paths = writable_files()
    objects = gc.get_objects() if paths else []
    _compressors[:] = (each for each in compressors_among(objects) if _descriptor(each) in paths)
    _buffers[:] = buffers_among(objects)
    archives.follow(objects)
    if _compressors:
        _to_finish.update([*_buffers, *_compressors])
    flush()
    for raw in [each for each in objects if type(each) is io.FileIO]:
        if not raw.closed and (path := paths.get(fd := raw.fileno())):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND:
                _files.append((raw, path, raw in lent))
                if path in created or not os.fstat(fd).st_size:
                    begun.add(path)
            elif raw.tell() == os.fstat(fd).st_size:
                appends.set_appending(fd, True)
                _files.append((raw, path, True))
                begun.add(path)


def take_back() -> None:
    """Let this process go on writing after what the tasks have added."""
    archives.follow([])
    for raw, _, is_lent in _files:
        if is_lent and not raw.closed:
            appends.set_appending(raw.fileno(), False)
            raw.seek(0, os.SEEK_END)
    for kept in (_files, _buffers, _compressors):
        kept.clear()


def tap() -> None:
    """Have the observer see what a task process writes to them."""
    for handler in _log_handlers():
        if "_builtin_open" in vars(handler):  # It may open its file later, as after a rollover.
            handler._builtin_open = io.open
    for buffer in _buffers:
        with suppress(ValueError):  # It is closed.
            if not buffer.readable():
                appends.keep_lines_whole(buffer)
    for raw, path, is_lent in _files:
        if not raw.closed:
            appends.Tap(raw, path_of(raw.fileno()) or path, is_lent)


def flush() -> None:
    """Write out all that the shared writers hold."""
    for function in _flushes:
        with suppress(ValueError):  # Its file is closed.
            function()
    for handler in _log_handlers():
        drain_queue(vars(handler).get("queue"), _LISTENER_SECONDS)
        with suppress(OSError, ValueError):  # `logging.shutdown` ignores these too.
            handler.flush()
    flush_buffers(_buffers)
    if _compressors:
        for compressor in _compressors:
            _end_member(compressor)
        flush_buffers(_buffers)


def buffers_among(objects: Iterable[Any]) -> list[Any]:
    """Return the layers between a writer and a regular file, those for text first."""
    found = [each for each in objects if type(each) in _LAYERS and _is_on_a_file(each)]
    return sorted(found, key=lambda each: type(each) is not io.TextIOWrapper)


def flush_buffers(buffers: Iterable[Any]) -> None:
    for buffer in buffers:
        with suppress(ValueError, RuntimeError):  # It is closed, or a daemon thread is in it.
            buffer.flush()


def _is_on_a_file(buffer: Any) -> bool:
    """Tell whether a buffer leads to a regular file, as a flush into a pipe may block."""
    try:
        under = getattr(buffer, "buffer", buffer)
        raw = getattr(under, "raw", under)
        if type(raw) is not io.FileIO:
            return bool(compressors_among([raw]))
        return raw.writable() and stat.S_ISREG(os.fstat(io.FileIO.fileno(raw)).st_mode)
    except (ValueError, OSError):
        return False


def _descriptor(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except (OSError, ValueError, AttributeError):  # It writes to memory.
        return None


def _log_handlers() -> list[Any]:
    references = getattr(sys.modules.get("logging"), "_handlerList", ())
    # A handler comes after the one that it passes its records to.
    return [handler for each in reversed(references) if (handler := each()) is not None]


def awaited_queues() -> Counter["Queue[Any]"]:
    """Find the queues on which threads are waiting, each with the number of those threads."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    frames = (frame for stack in stacks for frame, _ in stack)
    return Counter(frame.f_locals["self"] for frame in frames if frame.f_code is Queue.get.__code__)


def drain_queue(queue: Any, patience: float, threads: int = 1) -> None:
    """Wait until a queue's threads are done. They may be stuck, so an entry gets `patience`."""
    least, deadline = sys.maxsize, 0.0
    while isinstance(queue, Queue) and queue.unfinished_tasks and threading.active_count() > 1:
        size = queue.qsize()
        if not size and len(vars(queue.not_empty)["_waiters"]) >= threads:
            return
        if size < least:
            least, deadline = size, time.monotonic() + patience
        elif time.monotonic() > deadline:
            return
        time.sleep(0.001)


def compressors_among(objects: Iterable[Any]) -> list[Any]:
    """Return the compressors that are open for writing."""
    kinds = {getattr(sys.modules.get(module), name, None) for module, name in _COMPRESSORS.items()}
    found = [each for each in objects if type(each) in kinds]
    return [each for each in found if not each.closed and each.writable()]


def _end_member(file: Any) -> None:
    """Write what a compressor has been given as a whole member, and make it ready for the next.

    gzip, bzip2 and xz all read a file of several whole members as one stream. So each process
    compresses for itself, and adds a member in one write.
    """
    if file.closed:
        return
    if type(file).__name__ == "GzipFile":
        _end_gzip_member(file)
    elif file._pos:
        member = _held(file._fp, file._closefp)
        member.write(file._compressor.flush())
        member.hand_on()
        file._fp, file._closefp = member, True
        file._compressor, file._pos = type(file._compressor)(), 0
    elif not isinstance(file._fp, _Member):
        file._fp, file._closefp = _Member(file._fp, file._closefp), True


def _end_gzip_member(file: Any) -> None:
    member, is_used = _held(file.fileobj, file.myfileobj is not None), file.tell() > 0
    if is_used or member is not file.fileobj:  # At first, the header is in the file already.
        name, file.fileobj, file.myfileobj = file.name, member, None
        file.close()
        member.hand_on()
        file.__init__(name, "wb", fileobj=member)
        file.myfileobj = member


def _held(target: Any, closes: bool) -> "_Member":
    return target if isinstance(target, _Member) else _Member(target, closes)


class _Member:
    """This holds a member of a compressed file back until it is whole.

    It has no finalizer, as that might run before the compressor's.
    """

    def __init__(self, target: Any, closes: bool) -> None:
        self._target, self._closes = target, closes
        self._held = bytearray()

    def write(self, data: bytes) -> int:
        self._held += data
        return len(data)

    def flush(self) -> None:
        """Do nothing, since part of a member would be in the way of other processes' members."""

    def fileno(self) -> Any:
        return self._target.fileno()

    def hand_on(self) -> None:
        self._target.write(self._held)
        self._target.flush()
        self._held = bytearray()

    def close(self) -> None:
        if not self._target.closed:
            self.hand_on()
            if self._closes:
                self._target.close()


class _ArchiveWriters:
    """This notices when a task adds to a writer that keeps its file's index in memory.

    Each task has a copy of one that was opened at import, and only the driver's is closed. So what
    a task adds is lost, or spoils the file.
    """

    def __init__(self) -> None:
        self.follow([])

    def follow(self, objects: Sequence[Any]) -> None:
        """Follow the writers among these objects from now on."""
        kinds = {kind: exact_traits(kind).written for kind in set(map(type, objects))}
        if zipfile := sys.modules.get("zipfile"):
            kinds[zipfile.ZipFile] = lambda each: each.fp and (each.filename, len(each.filelist))
        self._writers = [(each, state) for each in objects if (state := kinds[type(each)])]
        self._states = self._look()

    def grown(self) -> list[str]:
        """Name the files that have been added to since the last call."""
        before, self._states = self._states, self._look()
        pairs = zip(before, self._states, strict=True)
        return [os.path.basename(str(old[0])) for old, new in pairs if old and new and old != new]

    def _look(self) -> list[Any]:
        return [state(writer) for writer, state in self._writers]


archives = _ArchiveWriters()
