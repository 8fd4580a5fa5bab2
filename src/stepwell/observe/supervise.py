"""Runs a task process under an observer, and leaves nothing of it behind."""

import contextlib
import functools
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from stepwell.observe.hooks.journal import Journal

if TYPE_CHECKING:
    from stepwell.observe.linux.tracer import Tracer

Observer = Literal["kernel", "python"]

_LINUX = sys.platform == "linux"
_GRACE_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0
_TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 5.0
_SIGNALS = (signal.SIGTERM, signal.SIGALRM)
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
    obstacle, memory = "a seccomp filter is refused here", kernel.Memory()
    while os.WIFSTOPPED(status := os.waitpid(pid, _WAIT_ALL)[1]):
        if status >> 16 != kernel.EVENT_SECCOMP:
            kernel.resume(pid)
            continue
        try:
            memory.read(pid, id(call), 1)
            obstacle = "" if kernel.pending_call(pid)[1] in syscalls.NAMES else obstacle
        except OSError as error:
            obstacle = f"a traced call can't be read ({error.strerror}); that needs Linux 5.3"
        os.kill(pid, signal.SIGKILL)
    memory.forget(pid)
    return obstacle


def supervise(
    start: Callable[[], NoReturn],
    *,
    observer: Observer,
    journal: Path,
    started: Callable[[int], None],
    grace: float | None = None,
) -> int:
    """Fork a child that calls `start`, and give its exit code once its whole tree has ended.

    The caller has one thread and no other children. SIGTERM to it ends the tree early,
    with `grace` seconds from SIGTERM to SIGKILL.
    """
    with contextlib.ExitStack() as stack:
        tree = _Tree(grace)
        if _LINUX:
            from stepwell.observe.linux import kernel

            kernel.adopt_orphans()
        if observer == "kernel":
            from stepwell.observe.linux.tracer import Tracer

            notes = stack.enter_context(contextlib.closing(Journal(str(journal), private=True)))
            tree.tracer = Tracer(notes, tree.tick_after)
            stack.callback(tree.tracer.pairing.part)  # the next task inherits this process's cores

        # Until the child has handlers of its own, and the tree a root, signals have to wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        wanted = dict.fromkeys(_SIGNALS, tree.signalled) | {signal.SIGCHLD: signal.SIG_DFL}
        handlers = {
            number: signal.signal(number, new) or signal.SIG_DFL for number, new in wanted.items()
        }
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        stack.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # or it may start the timer

        def child() -> NoReturn:
            for number, handler in handlers.items():
                ignored_term = (number, handler) == (signal.SIGTERM, signal.SIG_IGN)
                signal.signal(number, signal.SIG_DFL if ignored_term else handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            start()

        tree.pid = _fork(child, traced=tree.tracer is not None)
        try:
            started(tree.pid)
            # This wakes a wait that began just after a signal came, before its handler ran.
            signal.setitimer(signal.ITIMER_REAL, _IDLE_TICK_SECONDS, _IDLE_TICK_SECONDS)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            return tree.wait()
        except BaseException:
            tree.abandon()
            raise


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

    def __init__(self, grace: float | None) -> None:
        self._grace = _GRACE_SECONDS if grace is None else grace
        self.pid = 0
        self.tracer: Tracer | None = None
        self._sweeping = False
        self._deadline: float | None = None

    def wait(self) -> int:
        code = self._serve(until=self.pid)
        self._grace = _GRACE_SECONDS  # only a step that is still running has anything to save
        # Only Linux makes orphans our children. Elsewhere the process group has to do.
        while not _LINUX and self._group_lives():
            self._end()
            time.sleep(_TICK_SECONDS)
        with contextlib.suppress(ChildProcessError):
            if _LINUX:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WAIT_ALL)
                self._end()
                self._sweeping = True
                self._serve(until=None)
        return code

    def _serve(self, until: int | None) -> int:
        """Answer stops and collect exits, until this process's or the last."""
        tracer = self.tracer
        while True:
            pid, status = os.waitpid(-1, _WAIT_ALL)
            if tracer and os.WIFSTOPPED(status):
                tracer.stopped(pid, status)
                continue
            if tracer:
                tracer.exited(pid)
            if pid == until:
                return os.waitstatus_to_exitcode(status)

    def tick_after(self, seconds: float) -> bool:
        """False while the tree is being ended, as that goes by ticks of its own."""
        if self._deadline is None:
            signal.setitimer(signal.ITIMER_REAL, seconds, _TICK_SECONDS)
        return self._deadline is None

    def signalled(self, number: int, _: object) -> None:
        if self.tracer:
            self.tracer.pairing.part()
        if number == signal.SIGTERM:
            self._end()
        elif self._deadline is None:
            signal.setitimer(signal.ITIMER_REAL, _IDLE_TICK_SECONDS, _IDLE_TICK_SECONDS)
        elif time.monotonic() > self._deadline:
            self._send(signal.SIGKILL)  # on each tick, for those that were born meanwhile
            if self._sweeping and time.monotonic() > self._deadline + _PATIENCE_SECONDS:
                self._sweeping = False
                raise ChildProcessError("what is left is another user's, or stuck in the kernel")

    def _end(self) -> None:
        if self._deadline is None and self.pid:
            self._deadline = time.monotonic() + self._grace
            self._send(signal.SIGTERM, signal.SIGCONT)
            signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)

    def abandon(self) -> None:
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
