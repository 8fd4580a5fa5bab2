"""Files and log handlers that were opened for writing before the tasks began, as at import.

Each task process gets a copy of them. So that every line is written once, their buffers are empty
when a process is forked, all processes append, and each task flushes what it has added.
"""

import atexit
import fcntl
import gc
import io
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

from stepwell.observe import compressors, queues
from stepwell.observe.archives import Archives
from stepwell.observe.hooks import appends
from stepwell.observe.hooks.patches import Instead, Patches
from stepwell.observe.hooks.paths import path_of
from stepwell.observe.hooks.places import is_noise, is_users_code

_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_LISTENER_SECONDS = 0.5  # for one record, as a `QueueListener` may have been stopped

begun: set[str] = set()  # the paths that the project has emptied or removed in this process
created: set[str] = set()  # the files that its import made by appending
exit_handlers: list[FunctionType] = []  # of the project, which run in the driver alone
archives = Archives()
_flushes: list[Callable[[], object]] = []  # that the project wants called at exit
_buffers: list[Any] = []
_compressors: list[Any] = []
_files: list[tuple[io.FileIO, str, bool]] = []  # with its path, and whether we made it append
_to_finish: weakref.WeakSet[Any] = weakref.WeakSet()


@atexit.register
def _finish_compressors() -> None:
    """Left to Python's teardown, a last member may be cut short, and spoil the whole file."""
    flush_buffers(buffers_among(_to_finish))
    for compressor in compressors.among(_to_finish):
        compressor.close()


def note_flushes(patches: Patches) -> None:
    """Notice what the project gives to `atexit`. A `flush` method is called for every task too."""

    def register(call: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", "") == "flush" and not (args or kwargs):
            _flushes.append(function)
        elif isinstance(function, FunctionType) and is_users_code(function.__code__.co_filename):
            exit_handlers.append(function)
        return call(function, *args, **kwargs)

    patches.precede(atexit, "register", register, Instead)


def writable_files() -> dict[int, str]:
    """The paths of the regular files that this process has open for writing, by descriptor."""
    found = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # such as the descriptor of that very listing
            writes = fd > 2 and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            path = writes and stat.S_ISREG(os.fstat(fd).st_mode) and path_of(fd)
            if path and not is_noise(path):
                found[fd] = path
    return found


def untapped(files: dict[int, str]) -> list[str]:
    """The paths of those that are open for reading too, as a database's are, and have no tap."""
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
    _compressors[:] = (each for each in compressors.among(objects) if _descriptor(each) in paths)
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
        if "_builtin_open" in vars(handler):  # it may open its file later, as after a rollover
            handler._builtin_open = io.open
    for buffer in _buffers:
        with suppress(ValueError):  # it is closed
            if not buffer.readable():
                appends.keep_lines_whole(buffer)
    for raw, path, is_lent in _files:
        if not raw.closed:
            appends.Tap(raw, path_of(raw.fileno()) or path, is_lent)


def flush() -> None:
    for function in _flushes:
        with suppress(ValueError):  # its file is closed
            function()
    for handler in _log_handlers():
        queues.drain(vars(handler).get("queue"), _LISTENER_SECONDS)
        with suppress(OSError, ValueError):  # as in `logging.shutdown`
            handler.flush()
    flush_buffers(_buffers)
    if _compressors:
        for compressor in _compressors:
            compressors.end_member(compressor)
        flush_buffers(_buffers)


def buffers_among(objects: Iterable[Any]) -> list[Any]:
    """The layers between a writer and a regular file, text first."""
    found = [each for each in objects if type(each) in _LAYERS and _is_on_a_file(each)]
    return sorted(found, key=lambda each: type(each) is not io.TextIOWrapper)


def flush_buffers(buffers: Iterable[Any]) -> None:
    for buffer in buffers:
        with suppress(ValueError, RuntimeError):  # it is closed, or a daemon thread is in it
            buffer.flush()


def _is_on_a_file(buffer: Any) -> bool:
    """A flush into a pipe or a socket may block, and its errors aren't the step's."""
    try:
        under = getattr(buffer, "buffer", buffer)
        raw = getattr(under, "raw", under)
        if type(raw) is not io.FileIO:
            return bool(compressors.among([raw]))
        return raw.writable() and stat.S_ISREG(os.fstat(io.FileIO.fileno(raw)).st_mode)
    except (ValueError, OSError):
        return False


def _descriptor(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except (OSError, ValueError, AttributeError):  # it writes to memory
        return None


def _log_handlers() -> list[Any]:
    references = getattr(sys.modules.get("logging"), "_handlerList", ())
    # A handler comes after the one that it passes its records to.
    return [handler for each in reversed(references) if (handler := each()) is not None]
