"""The fork server: a fork of the driver, taken once the project is imported and traced.

The driver goes on to start threads and clients, which a fork would inherit half alive. The server
never does, so it forks a supervisor for each slot, and those fork the task processes. Every run
imports this module, so it loads what tasks need only once a task is sure to run.
"""

import gc
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from stepwell.execute import terminal
from stepwell.execute.process.streams import flush_all
from stepwell.libraries import adapter_for, loaded_facts
from stepwell.loading.program import Program
from stepwell.model.debug import debug
from stepwell.model.errors import StepwellError, UsageError
from stepwell.observe import open_writers

_DESCRIPTORS_FOR_THE_DRIVER = 24
_DESCRIPTORS_FOR_A_SLOT = 14
# The driver collects garbage more rarely than this, and tasks shouldn't inherit that.
_USUAL_GC_THRESHOLD = 2000
_SERVERS_HANDLERS = {
    signal.SIGCHLD: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.SIG_IGN,
    signal.SIGQUIT: signal.SIG_IGN,
    signal.SIGTERM: signal.SIG_IGN,
}
# A fork misses none of these threads. The libraries' adapters name more of them.
_HARMLESS_THREADS = ("stepwell-", "MainThread", "asyncio_")
_HARMLESS_NATIVE_THREADS = ("jemalloc_bg_thd",)
_EXITING = 0x4  # The kernel sets this flag on a thread that is ending.
_ENDING_SECONDS = 0.5


class ForkServer:
    """The driver's handle on its fork server. Any thread may start a task process through it.

    Making one forks, so make it before any thread or client is started.
    """

    def __init__(
        self, program: Program, grace: float | None = None, *, interactive: bool = False
    ) -> None:
        self.program = program
        self.is_interactive = interactive  # A task may take the terminal for a debugger.
        self._grace = grace  # These seconds from SIGTERM to SIGKILL overrule any batch's own.
        self._channel, theirs = socket.socketpair()
        flush_all()
        open_writers.lend()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of threads, which are checked below.
            self._pid = os.fork()
        if self._pid == 0:
            self._channel.close()
            _serve(theirs, program)
        theirs.close()
        # If a fork may hang, each task process starts afresh and imports the project again.
        self.forks = _fork_is_safe()
        self._supervisors: list[SupervisorHandle] = []
        self._idle: list[SupervisorHandle] = []
        self._lock = threading.Lock()
        kind = "forks" if self.forks else "fresh interpreters, as a fork may hang"
        debug("the fork server is process %d, and task processes are %s", self._pid, kind)

    def warm_up(self) -> None:
        """Let the server get ready in the background. Call it when tasks are sure to run."""
        with self._lock:
            if not self._supervisors:
                self._idle.append(self._new_supervisor())

    def start(
        self, folder: Path, observe: str, descriptors: Sequence[int], grace: float | None
    ) -> "SupervisorHandle":
        """Start a task process on the batch in the folder.

        The descriptors are the task's ends for reports, output and requests, and then the
        monitor's end for output.
        """
        grace = grace if self._grace is None else self._grace
        message = pickle.dumps((folder, observe, self.forks, grace))
        with self._lock:
            while self._idle:
                if (supervisor := self._idle.pop()).start(message, descriptors):
                    return supervisor
            supervisor = self._new_supervisor()
        if not supervisor.start(message, descriptors):
            raise StepwellError(
                "no process could be started for the step",
                "The run's fork server has ended: see any error above, or else it was killed, "
                "or the machine is out of processes or memory.",
            )
        return supervisor

    def close(self) -> None:
        """Return once every process has ended."""
        debug("waiting for the fork server and its %d supervisors to end", len(self._supervisors))
        for supervisor in self._supervisors:
            supervisor.close()
        self._channel.close()
        with suppress(ChildProcessError, ProcessLookupError):
            if not self._supervisors:  # It has started nothing, so there is nothing to wait for.
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        open_writers.take_back()

    def _new_supervisor(self) -> "SupervisorHandle":
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._channel, [b"+"], [theirs.fileno()])
        self._supervisors.append(SupervisorHandle(ours, self._idle.append))
        return self._supervisors[-1]


class SupervisorHandle:
    """The driver's end of the channel to one supervisor.

    While a batch runs, it stands for that batch's task process and all that this has started. It
    becomes readable when all of those have ended.
    """

    def __init__(
        self, channel: socket.socket, on_idle: Callable[["SupervisorHandle"], None]
    ) -> None:
        self._channel = channel
        self._on_idle = on_idle
        self._pid: int | None = None
        self.task_pid: int | None = None

    def start(self, message: bytes, descriptors: Sequence[int]) -> bool:
        """Return False if the supervisor has died."""
        with suppress(ConnectionError):
            socket.send_fds(self._channel, [message], descriptors)
        self._pid = self._pid or self._receive()
        self.task_pid = self._receive()
        if self.task_pid is None:
            return False
        terminal.groups.add(self.task_pid)
        return True

    def fileno(self) -> int:
        return self._channel.fileno()

    def terminate(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, terminal.ending_signal())

    def exit_code(self) -> int | None:
        """Wait for the task process to end. There is no code if the supervisor was killed."""
        code = self._receive()
        debug("task process %s has ended with code %s", self.task_pid, code)
        terminal.groups.discard(self.task_pid or 0)
        if code is not None:
            self._on_idle(self)
        elif self.task_pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.task_pid, signal.SIGKILL)
        return code

    def close(self) -> None:
        self._channel.close()

    def _receive(self) -> int | None:
        with suppress(ConnectionError):
            if data := self._channel.recv(struct.calcsize("i"), socket.MSG_WAITALL):
                return int(struct.unpack("i", data)[0])
        return None


def affordable_slots(wanted: int) -> int:
    """Return how many steps can run at once within the limit on open files, or raise if none."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return wanted
    taken = len(os.listdir("/dev/fd")) + _DESCRIPTORS_FOR_THE_DRIVER
    if limit < (needed := taken + _DESCRIPTORS_FOR_A_SLOT):
        raise UsageError(
            f"a process may open only {limit} files here, and a run needs {needed}",
            "Raise the limit, as with `ulimit -n 1024`.",
        )
    return min(wanted, (limit - taken) // _DESCRIPTORS_FOR_A_SLOT)


def _serve(channel: socket.socket, program: Program) -> NoReturn:
    """Be the server: fork a supervisor for each socket that comes down the channel."""
    try:
        handlers = _take_over_signals()
        drivers_terminal = _leave_terminal()
        _forget_event_loop()
        supervisors: list[int] = []
        while (request := socket.recv_fds(channel, 1, 1))[0]:
            from stepwell.execute.supervisor import Supervisor

            if not supervisors:
                _preload(program)
            for descriptor in request[1]:
                if (pid := os.fork()) == 0:
                    channel.close()
                    own = socket.socket(fileno=descriptor)
                    Supervisor(own, program, drivers_terminal, handlers).serve()
                    os._exit(0)
                supervisors.append(pid)
                os.close(descriptor)
        _end(supervisors)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _take_over_signals() -> dict[int, Any]:
    """Leave the terminal's signals to the driver, and return the handlers that tasks get back."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    handlers: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    for number, ours in _SERVERS_HANDLERS.items():
        handler = signal.signal(number, ours)
        # An event loop's handlers do nothing without the loop, which stays in the driver.
        owner = getattr(getattr(handler, "func", handler), "__module__", None) or ""
        if callable(handler) and not owner.startswith(("asyncio", "stepwell.")):
            handlers[number] = handler
    return handlers


def _leave_terminal() -> tuple[int, int]:
    """Let go of standard input and output, and return copies of input and errors for a debugger."""
    null = os.open(os.devnull, os.O_RDWR)
    copies = os.dup(0), os.dup(2)
    os.dup2(null, 0)
    os.dup2(null, 1)
    if null > 2:
        os.close(null)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    return copies


def _forget_event_loop() -> None:
    """In a notebook a loop is running, which would keep a task from starting its own."""
    if asyncio := sys.modules.get("asyncio"):
        asyncio._set_running_loop(None)
        if sys.version_info < (3, 12):  # Later versions forget the thread's loop at a fork.
            with suppress(AttributeError):
                policy = asyncio.get_event_loop_policy()
                policy._local = type(policy._local)()


def _preload(program: Program) -> None:
    """Do once what every task process would otherwise do for itself."""
    from stepwell.execute.process.randomness import process_makers
    from stepwell.execute.resources import loaded_pools
    from stepwell.fingerprint.generators import process_generators
    from stepwell.observe.process_tree import choose_observer
    from stepwell.observe.watch import prepare
    from stepwell.store.encoding import pickler  # noqa: F401

    choose_observer("auto")
    loaded_pools()
    process_generators()
    process_makers()
    prepare(program.root)
    gc.freeze()
    gc.set_threshold(min(gc.get_threshold()[0], _USUAL_GC_THRESHOLD))


def _end(supervisors: list[int]) -> None:
    # The signal is repeated, since a supervisor heeds it only while it has a batch.
    while supervisors := [pid for pid in supervisors if not os.waitpid(pid, os.WNOHANG)[0]]:
        for pid in supervisors:
            os.kill(pid, signal.SIGTERM)
        time.sleep(0.001)


def has_users_threads() -> bool:
    """Tell whether another thread of Python may be doing the project's work."""
    current = threading.current_thread()
    return not all(each is current or _is_harmless(each) for each in threading.enumerate())


def _is_harmless(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    modules = type(thread).__module__, getattr(target, "__module__", None) or ""
    names = *_HARMLESS_THREADS, *loaded_facts("harmless_thread_names")
    return thread.name.startswith(names) or any(
        adapter_for(module).has_harmless_threads for module in modules
    )


def _fork_is_safe() -> bool:
    """Tell whether a fork of this process can be trusted not to hang for want of a thread.

    Ask just after a fork, since libraries that survive one have ended their threads then.
    """
    if sys.platform != "linux" or has_users_threads():
        return False
    threads = threading.enumerate()
    # In a fork, Python 3.11 still has the parent's number for the current thread.
    known = {str(threading.get_native_id()), *(str(thread.native_id) for thread in threads)}
    try:
        names = (_thread_name(tid) for tid in os.listdir("/proc/self/task") if tid not in known)
        harmless = *_HARMLESS_NATIVE_THREADS, *loaded_facts("harmless_native_threads")
        return all(name is None or name.startswith(harmless) for name in names)
    except OSError:
        return False


def _thread_name(tid: str) -> str | None:
    """Return a native thread's name, or None if it has ended or is ending.

    One that Python has just joined has some way to go yet, so a running one gets a moment.
    """
    deadline = time.monotonic() + _ENDING_SECONDS
    while True:
        try:
            with open(f"/proc/self/task/{tid}/stat", "rb") as file:
                name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
        except (FileNotFoundError, ProcessLookupError):
            return None
        state, *fields = rest.split()
        if int(fields[5]) & _EXITING:
            return None
        if state == b"S" or time.monotonic() > deadline:
            return name.decode(errors="replace")
        time.sleep(0.001)
