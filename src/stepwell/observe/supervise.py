"""Runs a task process under an observer, and leaves nothing of it behind."""

import contextlib
import functools
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from stepwell.observe import outside_signals
from stepwell.observe.hooks.journal import RELEASE, Journal

if TYPE_CHECKING:
    from stepwell.observe.linux.tracer import SyscallTracer

Observer = Literal["kernel", "python"]

_LINUX = sys.platform == "linux"
_GRACE_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0
_TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 5.0
# A keeper passes on the first two. SIGQUIT is a second Ctrl-C, which cuts the grace short.
ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
_SIGNALS = (*ENDINGS, signal.SIGALRM)
_PARENT, _IGNORED_SIGNALS, _CAUGHT_SIGNALS = 4, 33, 34
# Their death raises an error in their parent, even while that is saving. It ends them itself.
_DEPENDANTS = (b"pt_data_worker\n",)
_WAIT_ALL = 0x40000000 if _LINUX else 0  # threads too

is_nested = False  # this run was started by a step, so its processes may have a tracer already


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
    # A debugger starts threads in every fork, and each of them waits for an answer too.
    while True:
        thread, status = os.waitpid(-pid, _WAIT_ALL)
        if not os.WIFSTOPPED(status):
            if thread == pid:
                break
        elif status >> 16 != kernel.EVENT_SECCOMP:
            kernel.resume(thread)
        else:
            try:
                memory.read(thread, id(call), 1)
                obstacle = "" if kernel.pending_call(thread)[1] in syscalls.NAMES else obstacle
            except OSError as error:
                obstacle = f"a traced call can't be read ({error.strerror}); that needs Linux 5.3"
            memory.forget(thread)
            os.kill(pid, signal.SIGKILL)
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

    The caller has one thread and no other children. SIGTERM or SIGINT to it goes on to the
    tree, which is killed `grace` seconds later.
    """
    with contextlib.ExitStack() as stack:
        tree = _Tree(grace, journal.parent)
        if _LINUX:
            from stepwell.observe.linux import kernel

            kernel.adopt_orphans()
        if observer == "kernel":
            from stepwell.observe.linux.tracer import SyscallTracer

            notes = stack.enter_context(contextlib.closing(Journal(str(journal), private=True)))
            tree.tracer = SyscallTracer(notes, tree.tick_after)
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
        for number in ENDINGS:  # or one of them may start the timer
            stack.callback(signal.signal, number, signal.SIG_IGN)

        def child() -> NoReturn:
            for number, handler in handlers.items():
                was_held_off = number in ENDINGS and handler == signal.SIG_IGN
                signal.signal(number, signal.SIG_DFL if was_held_off else handler)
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
    released, telling = os.pipe() if traced and is_nested else (0, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the probe may run beside threads
        pid = os.fork()
    if pid == 0:
        try:
            os.close(go)
            if _LINUX:
                kernel.die_with_parent()
            if telling:
                os.close(released)
                os.access(RELEASE, os.F_OK)
                os.close(telling)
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
        if telling:
            os.close(telling)
            os.read(released, 1)
            os.close(released)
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

    def __init__(self, grace: float | None, folder: Path) -> None:
        self._folder = folder
        self._members = {0, os.getpid()}  # all that it has ever had, and its keeper
        self._grace = _GRACE_SECONDS if grace is None else grace
        self.pid = 0
        self.tracer: SyscallTracer | None = None
        self._sweeping = self._is_hurried = False
        self._ending = 0  # the signal that the tree has been sent
        self._deadline: float | None = None

    def wait(self) -> int:
        code = self._serve(until=self.pid)
        # Only a step that is still running has anything to save.
        self._grace = _GRACE_SECONDS
        # Only Linux makes orphans our children. Elsewhere the process group has to do.
        while not _LINUX and self._group_lives():
            self._end()
            time.sleep(_TICK_SECONDS)
        with contextlib.suppress(ChildProcessError):
            if _LINUX:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WAIT_ALL)
                self._end()
                if self._ending == signal.SIGINT:  # a shell's background jobs ignore it
                    deaf = [pid for pid in _descendants() if _ignores(pid, signal.SIGINT)]
                    _signal(deaf, signal.SIGTERM)
                self._sweeping = True
                self._serve(until=None)
        return code

    def _serve(self, until: int | None) -> int:
        """Answer stops and collect exits, until this process's or the last."""
        tracer = self.tracer
        while True:
            pid, status = os.waitpid(-1, _WAIT_ALL)
            if tracer and os.WIFSTOPPED(status):
                self._members.add(pid)
                if status >> 8 in ENDINGS:
                    self._note_sender(pid, status >> 8)
                tracer.stopped(pid, status)
                continue
            if tracer:
                tracer.exited(pid)
            if pid == until:
                return os.waitstatus_to_exitcode(status)

    def _note_sender(self, pid: int, number: int) -> None:
        from stepwell.observe.linux import kernel

        if kernel.sender(pid) not in self._members:
            outside_signals.note(self._folder, number, is_child=pid != self.pid)

    def tick_after(self, seconds: float) -> bool:
        """False while the tree is being ended, as that goes by ticks of its own."""
        if self._deadline is None:
            signal.setitimer(signal.ITIMER_REAL, seconds, _TICK_SECONDS)
        return self._deadline is None

    def signalled(self, number: int, _: object) -> None:
        if self.tracer:
            self.tracer.pairing.part()
        if number in ENDINGS:
            outside_signals.note(self._folder, number)
        if number == signal.SIGQUIT:
            self._hurry()
        elif number in ENDINGS:
            self._end(number)
        elif self._deadline is None:
            signal.setitimer(signal.ITIMER_REAL, _IDLE_TICK_SECONDS, _IDLE_TICK_SECONDS)
        elif time.monotonic() > self._deadline:
            self._send(signal.SIGKILL)  # on each tick, for those that were born meanwhile
            if self._sweeping and time.monotonic() > self._deadline + _PATIENCE_SECONDS:
                self._sweeping = False
                raise ChildProcessError("what is left is another user's, or stuck in the kernel")
        elif self._sweeping and all(_ignores(pid, signal.SIGTERM) for pid in _descendants()):
            # What is left isn't saving anything, so it needn't sit out the whole grace.
            self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def _hurry(self) -> None:
        if not self._is_hurried:
            self._is_hurried = True
            self._grace, self._deadline = min(self._grace, _GRACE_SECONDS), None
            self._end(signal.SIGINT)

    def _end(self, number: int = signal.SIGTERM) -> None:
        if self._deadline is None and self.pid:
            self._ending, self._deadline = number, time.monotonic() + self._grace
            self._send(number, signal.SIGCONT)
            signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)

    def abandon(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                self._send(signal.SIGKILL)
                os.waitpid(-1, _WAIT_ALL)

    def _send(self, *signals: int) -> None:
        targets = _descendants() if _LINUX else [-self.pid]
        if signal.SIGTERM in signals:
            targets = [pid for pid in targets if not _is_left_to_parent(pid)]
        _signal(targets, *signals)

    def _group_lives(self) -> bool:
        try:
            os.killpg(self.pid, 0)
        except OSError:
            return False
        return True


def _signal(targets: Iterable[int], *signals: int) -> None:
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(target, number)


def _status(pid: int, field: int) -> int:
    """A number in the process's `stat` file, by its position in proc(5). 0 once it has gone."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[field - 3])
    return 0


def _ignores(pid: int, number: int) -> bool:
    return bool(_status(pid, _IGNORED_SIGNALS) >> (number - 1) & 1)


def _is_left_to_parent(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        if file.read() in _DEPENDANTS:
            return bool(_status(_status(pid, _PARENT), _CAUGHT_SIGNALS) >> (signal.SIGTERM - 1) & 1)
    return False


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        children.setdefault(_status(pid, _PARENT), []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found
