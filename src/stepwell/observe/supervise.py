"""Runs a task process under an observer, and leaves nothing of it behind."""

import contextlib
import functools
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from stepwell.observe.hooks.journal import Journal

if TYPE_CHECKING:
    from stepwell.observe.linux.tracer import Tracer

Observer = Literal["kernel", "python"]

_LINUX = sys.platform == "linux"
_GRACE_SECONDS = 2.0
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGALRM}
_WAIT_ALL = 0x40000000 if _LINUX else 0  # threads too


def choose_observer(requested: str) -> tuple[Observer, str]:
    """The observer for "auto" or "python", and why tracing is unavailable if it is."""
    if requested == "python":
        return "python", ""
    obstacle = _obstacle()
    return ("python" if obstacle else "kernel"), obstacle


@functools.cache
def _obstacle() -> str:
    if not _LINUX:
        return "tracing needs Linux"
    from stepwell.observe.linux import kernel, syscalls, tracer  # noqa: F401 (forks inherit it)

    if not syscalls.SUPPORTED:
        return "tracing needs a 64-bit Python on x86-64 or AArch64"

    def call() -> NoReturn:
        os.access("/", os.F_OK)
        os._exit(0)

    try:
        pid = _fork(call, traced=True)
    except OSError as error:
        return f"ptrace is refused here ({error.strerror})"
    obstacle = "a seccomp filter is refused here"
    while os.WIFSTOPPED(status := os.waitpid(pid, _WAIT_ALL)[1]):
        if status >> 16 != kernel.EVENT_SECCOMP:
            kernel.resume(pid)
            continue
        try:
            kernel.read_bytes(pid, id(call), 1)
            obstacle = "" if kernel.pending_call(pid)[1] in syscalls.NAMES else obstacle
        except OSError as error:
            obstacle = f"a traced call can't be read ({error.strerror}); that needs Linux 5.3"
        os.kill(pid, signal.SIGKILL)
    return obstacle


def supervise(
    start: Callable[[], NoReturn],
    *,
    observer: Observer,
    journal: Path,
    started: Callable[[int], None],
) -> int:
    """Fork a child that calls `start`, and give its exit code once its whole tree has ended.

    The caller has one thread and no other children. SIGTERM to it ends the tree early.
    """
    with contextlib.ExitStack() as stack:
        restore = stack.enter_context(_signals_held())
        tracer = None
        if _LINUX:
            from stepwell.observe.linux import kernel

            kernel.adopt_orphans()
        if observer == "kernel":
            from stepwell.observe.linux.tracer import Tracer

            tracer = Tracer(stack.enter_context(contextlib.closing(Journal(str(journal)))))

        def child() -> NoReturn:
            restore()
            start()

        tree = _Tree(_fork(child, traced=tracer is not None), tracer)
        try:
            started(tree.pid)
            return tree.wait()
        except BaseException:
            tree.abandon()
            raise


@contextlib.contextmanager
def _signals_held() -> Iterator[Callable[[], None]]:
    """Signals are taken with `sigwait`, so none can slip in just before a blocking call."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}

    def restore(term: signal.Handlers | None = signal.SIG_DFL) -> None:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if term is not None:
            signal.signal(signal.SIGTERM, term)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        yield restore
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number in signal.sigpending() & _SIGNALS:
            signal.sigwait({number})
        restore(None)


def _fork(start: Callable[[], NoReturn], traced: bool) -> int:
    if _LINUX:
        from stepwell.observe.linux import kernel

    wait, go = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the probe may run beside threads
        pid = os.fork()
    if pid == 0:
        try:
            os.close(go)
            if _LINUX:
                kernel.die_with_parent()
            if os.read(wait, 1):
                os.close(wait)
                if traced:
                    kernel.install_filter()
                start()
        except SystemExit as leaving:
            os._exit(leaving.code if isinstance(leaving.code, int) else bool(leaving.code))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    try:
        os.setpgid(pid, pid)
        if traced:
            kernel.seize(pid)
        os.write(go, b"!")
    except OSError:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    finally:
        os.close(wait)
        os.close(go)
    return pid


class _Tree:
    """A task process and everything that it starts."""

    def __init__(self, pid: int, tracer: "Tracer | None") -> None:
        self.pid = pid
        self._tracer = tracer
        self._code: int | None = None
        self._ending = False

    def wait(self) -> int:
        while True:
            try:
                idle = self._collect()
            except ChildProcessError:
                if _LINUX or not self._group_lives():
                    assert self._code is not None
                    return self._code
                idle = True
            if self._code is not None:
                self._end()
            if idle or signal.sigpending() - {signal.SIGCHLD}:
                self._obey(signal.sigwait(_SIGNALS))

    def _collect(self) -> bool:
        """Deal with a bounded number of stops and exits, and say whether that was all."""
        for _ in range(256):
            pid, status = os.waitpid(-1, os.WNOHANG | _WAIT_ALL)
            if pid == 0:
                return True
            if self._tracer and os.WIFSTOPPED(status):
                self._tracer.stopped(pid, status)
                continue
            if self._tracer:
                self._tracer.exited(pid)
            if pid == self.pid and self._code is None:
                self._code = os.waitstatus_to_exitcode(status)
        return False

    def _obey(self, received: int) -> None:
        if received == signal.SIGTERM:
            self._end()
        elif received == signal.SIGALRM and self._ending:
            self._send(signal.SIGKILL)

    def _end(self) -> None:
        if not self._ending:
            self._ending = True
            self._send(signal.SIGTERM, signal.SIGCONT)
            # SIGKILL is repeated, for processes that were born while it was being sent.
            signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS, 0.05)

    def abandon(self) -> None:
        self._tracer = None
        with contextlib.suppress(ChildProcessError):
            while True:
                self._send(signal.SIGKILL)
                os.waitpid(-1, _WAIT_ALL)

    def _send(self, *signals: int) -> None:
        for target in _descendants() if _LINUX else [-self.pid]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                for number in signals:
                    os.kill(target, number)

    def _group_lives(self) -> bool:
        try:
            os.killpg(self.pid, 0)
        except OSError:
            return False
        return True


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found
