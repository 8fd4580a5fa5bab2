"""A host's lines to a task process: its folder, its pipes and its end."""

import os
import pickle
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from stepwell.execute import messages as m
from stepwell.execute.failures import memory_kills

BLOCK = 1 << 16


class Process(Protocol):
    """A task process, with all that it starts. It is readable when the whole tree has ended."""

    def fileno(self) -> int: ...

    def exit_code(self) -> int | None: ...

    def terminate(self) -> None: ...


# It takes a batch's folder, the observer asked for, four descriptors and the grace. The descriptors
# are the task's ends for reports, output and requests, and the host's end for output.
Starter = Callable[[Path, str, Sequence[int], float | None], Process]


class TaskChannels:
    def __init__(self, start: Starter, folder: Path, spec: m.BatchSpec) -> None:
        """Starts the process on its first batch."""
        self.folder = folder
        self.is_waiting = False  # for another batch, which goes to it the way its reports come
        self.kills = memory_kills()
        self._ended = False
        with ExitStack() as ours, ExitStack() as theirs:
            folder.mkdir()
            ours.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / m.SPEC_FILE).write_bytes(pickle.dumps(spec, pickle.HIGHEST_PROTOCOL))
            reports, output = socket.socketpair(), os.pipe()
            requests = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
            for line in (*reports, *requests):
                line.settimeout(None)  # whatever default the project has set
            for stack, end in ((ours, 0), (theirs, 1)):
                stack.enter_context(reports[end])
                stack.callback(os.close, output[end])
                stack.enter_context(requests[end])
            self.reports, self.output, self.requests = reports[0], output[0], requests[0]
            os.set_blocking(self.output, False)
            # A rootless container engine starts setuid programs, which tracing would break.
            observe = "python" if spec.setting.container else spec.observe
            ends = reports[1].fileno(), output[1], requests[1].fileno(), output[0]
            self.process = start(folder, observe, ends, spec.setting.grace)
            self._ours = ours.pop_all()

    def hand_over(self, spec: m.BatchSpec) -> bool:
        """Give a waiting process its next batch. False if it has died meanwhile."""
        try:
            self.reports.sendall(m.frame(spec))
        except ConnectionError:
            return False
        self.is_waiting = False
        return True

    def read_reports(self) -> bytes:
        """Nothing once the line is closed. Raises BlockingIOError rather than wait."""
        try:
            return self.reports.recv(BLOCK, socket.MSG_DONTWAIT)
        except ConnectionError:  # it died with a batch unread
            return b""

    def read_output(self) -> bytes:
        return os.read(self.output, BLOCK)

    def exit_code(self) -> int | None:
        self._ended = True
        return self.process.exit_code()

    def close(self) -> None:
        """Returns once the process has ended."""
        with self._ours:
            if self.is_waiting:
                self.reports.close()
            elif not self._ended:
                self.process.terminate()
            if not self._ended:
                self.exit_code()
