"""A task process that has loaded a model becomes a template, and runs items in copies of itself.

So the model is loaded once, and whatever an item does to it ends with that copy.
"""

import fcntl
import gc
import os
import pickle
import signal
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from stepwell.execute.forking import can_fork, end_idle_threads
from stepwell.execute.messages import BatchSpec, TaskReport, write_all
from stepwell.execute.process import streams
from stepwell.observe import open_writers
from stepwell.observe.hooks import usage
from stepwell.observe.hooks.recorder import has_flag, is_library, module_of, recorder
from stepwell.observe.process_tree import ENDINGS
from stepwell.observe.watch import reopen

_ORPHAN_SECONDS = 0.1


class Handover(NamedTuple):
    """A copy leaves this to its template as it ends: its last report, and where it had got to."""

    report: TaskReport
    batch: BatchSpec
    position: int
    is_final: bool = False  # The template must end too.


class Unwinding(BaseException):
    """This takes a new template out of the item that its first copy has finished."""


class Template:
    """This is one process's part among templates and their copies. A copy may become one too."""

    def __init__(self, *, is_possible: bool) -> None:
        self.is_template = False
        self._to_parent: int | None = None  # A copy leaves its handover in this file.
        self._from_copy = -1
        self._inherited = _shared_outputs() if is_possible else set()
        self._readable: list[int] = []

    @property
    def is_copy(self) -> bool:
        return self._to_parent is not None

    def become(self) -> bool:
        """Make this process a template, unless a fork would hang or would share an open output."""
        if sys.platform != "linux" or not _shared_outputs() <= self._inherited:
            return False
        end_idle_threads()
        with usage.own_fork():
            if not can_fork():
                return False
        from stepwell.observe.linux import kernel

        kernel.adopt_orphans()
        gc.freeze()  # A collection in a copy would otherwise copy the whole heap.
        self._readable = list(filter(_is_read_only, map(int, os.listdir("/dev/fd"))))
        self.is_template, self._from_copy = True, kernel.memory_file()
        return True

    def fork(self) -> Handover | None:
        """Return None in a new copy. In the template, wait for the copy and return its handover."""
        streams.flush_all()
        os.ftruncate(self._from_copy, 0)
        os.lseek(self._from_copy, 0, os.SEEK_SET)
        # The copy gets these signals too, and the template has to outlive it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
        with usage.own_fork(), warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if pid:
            handover = self._wait(pid)
            if signal.sigpending().intersection(ENDINGS):
                return handover._replace(is_final=True)
        else:
            self._start_copy()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return handover if pid else None

    def hand_over(self, handover: Handover) -> None:
        assert self._to_parent is not None
        write_all(self._to_parent, pickle.dumps(handover, pickle.HIGHEST_PROTOCOL))

    def _start_copy(self) -> None:
        self.is_template, self._to_parent = False, self._from_copy
        for descriptor in self._readable:
            with suppress(OSError):  # It has been closed since.
                reopen(descriptor)
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False

    def _wait(self, pid: int) -> Handover:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        size = os.fstat(self._from_copy).st_size
        try:
            handover: Handover = pickle.loads(os.pread(self._from_copy, size, 0))
        except (EOFError, pickle.UnpicklingError):
            _end_as(code)
        # Only the supervisor can end what the copy has left running.
        return handover._replace(is_final=True) if _has_orphans() else handover


def _shared_outputs() -> set[object]:
    """Name the files, event loops and memory that a fork would share. Locks are no matter."""
    found: set[object] = {*open_writers.writable_files().items()}
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            found.update(
                [descriptor] if "eventpoll" in os.readlink(f"/dev/fd/{descriptor}") else []
            )
    with suppress(OSError), open("/proc/self/maps") as maps:
        rows = (line.split(None, 4) for line in maps if " rw-s " in line and "/sem." not in line)
        found.update(row[4] for row in rows)
    return found


def _is_read_only(descriptor: int) -> bool:
    with suppress(OSError):  # The descriptor of the listing itself is closed.
        return (
            descriptor > 2 and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        )
    return False


def _end_as(code: int) -> NoReturn:
    """End as a copy has ended that left no report, so that the monitor can say how."""
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(abs(code))


def _has_orphans() -> bool:
    deadline = time.monotonic() + _ORPHAN_SECONDS
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] or time.monotonic() < deadline:
            time.sleep(0.001)
        return True
    return False


def unwind(give_up: Callable[[], NoReturn]) -> NoReturn:
    """Leave the item's frames, but give up before any of their clean-up could be done twice.

    Only the `with` blocks of known libraries may end. Call `sys.setprofile(None)` afterwards.
    """

    def guard(frame: FrameType, event: str, called: Any) -> None:
        is_exit = event == "c_call" and called.__name__ == "__exit__"
        if event.endswith("call") and not is_exit and not _is_harmless(frame):
            give_up()

    sys.setprofile(guard)
    raise Unwinding


def _is_harmless(start: FrameType) -> bool:
    frame: FrameType | None = start
    while frame and not recorder.runs_project(frame):
        package = module_of(frame).partition(".")[0]
        if package == "stepwell" or frame.f_code.co_name == "<hook>":
            return frame is start
        if frame.f_code.co_name == "__exit__":
            is_known = has_flag(package, "only_stamps") and not has_flag(package, "muted")
            return is_known or not is_library(package)
        frame = frame.f_back
    return False
