"""The driver's side of the local backend."""

import os
import pickle
import signal
import socket
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepwell.backends.local import warm
from stepwell.backends.local.forking import fork_is_safe
from stepwell.execute.monitor import terminal
from stepwell.execute.process.streams import flush_all
from stepwell.loading.program import Program
from stepwell.model.errors import StepwellError
from stepwell.observe import open_writers


class _Keeper:
    """One slot. While it runs a batch, it stands for that batch's process tree."""

    def __init__(self, channel: socket.socket, backend: "LocalBackend") -> None:
        self._channel = channel
        self._backend = backend
        self._pid: int | None = None
        self._task: int | None = None

    def start(self, message: bytes, descriptors: Sequence[int]) -> bool:
        with suppress(ConnectionError):
            socket.send_fds(self._channel, [message], descriptors)
        self._pid = self._pid or self._hear()
        self._task = self._hear()
        terminal.groups.update(filter(None, [self._task]))
        return self._task is not None

    def fileno(self) -> int:
        return self._channel.fileno()

    def terminate(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, terminal.ending_signal())

    def exit_code(self) -> int | None:
        code = self._hear()
        terminal.groups.discard(self._task or 0)
        if code is not None:
            self._backend.idle.append(self)
        elif self._task:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._task, signal.SIGKILL)
        return code

    def close(self) -> None:
        self._channel.close()

    def _hear(self) -> int | None:
        with suppress(ConnectionError):
            if data := self._channel.recv(warm.NUMBER_BYTES, socket.MSG_WAITALL):
                return int.from_bytes(data, "little", signed=True)
        return None


class LocalBackend:
    """Make it before the driver starts any thread or client, as it forks."""

    def __init__(
        self, program: Program, grace: float | None = None, *, interactive: bool = False
    ) -> None:
        """`grace` is the time from SIGTERM to SIGKILL, if not the usual."""
        self.is_interactive = interactive  # a task may take the terminal for a debugger
        self._grace = grace
        self._channel, theirs = socket.socketpair()
        flush_all()
        open_writers.lend()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads, which `fork_is_safe` looks into
            self._pid = os.fork()
        if self._pid == 0:
            self._channel.close()
            warm.serve(theirs, program)
        theirs.close()
        # Otherwise each task process starts afresh, and imports the project again.
        self.forks = fork_is_safe()
        self.idle: list[_Keeper] = []
        self._keepers: list[_Keeper] = []
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """When tasks are sure to run, the warm process can get ready while their keys are made."""
        with self._lock:
            if not self._keepers:
                self.idle.append(self._new_keeper())

    def start(
        self, folder: Path, observe: str, descriptors: Sequence[int], grace: float | None = None
    ) -> _Keeper:
        grace = grace if self._grace is None else self._grace
        message = pickle.dumps((str(folder), observe, self.forks, grace))
        with self._lock:
            while self.idle:
                if (keeper := self.idle.pop()).start(message, descriptors):
                    return keeper
            keeper = self._new_keeper()
        if not keeper.start(message, descriptors):
            raise StepwellError(
                "no process could be started for the step",
                "The run's warm process has ended: see any error above, or else it was killed, "
                "or the machine is out of processes or memory.",
            )
        return keeper

    def close(self) -> None:
        """Returns once every process has ended."""
        for keeper in self._keepers:
            keeper.close()
        self._channel.close()
        with suppress(ChildProcessError, ProcessLookupError):
            if not self._keepers:  # it may still be warming up, for nothing
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        open_writers.take_back()

    def _new_keeper(self) -> _Keeper:
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._channel, [b"+"], [theirs.fileno()])
        self._keepers.append(_Keeper(ours, self))
        return self._keepers[-1]
