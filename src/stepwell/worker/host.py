"""Runs one batch: starts its task process, follows it, and files what each task did."""

import os
import pickle
import selectors
import shutil
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stepwell.model.errors import StepwellError
from stepwell.model.records import Failure
from stepwell.model.secrecy import secret_values
from stepwell.reuse.tasks import Task
from stepwell.worker import failures
from stepwell.worker import messages as m
from stepwell.worker.checkpointing import checkpoint_name, checkpoints_kept
from stepwell.worker.filing import Filed, Filer
from stepwell.worker.output import Output
from stepwell.worker.specs import SpecWriter
from stepwell.worker.supply import Supply

_POLL_SECONDS = 0.2
_BLOCK = 1 << 16


class Process(Protocol):
    """A task process, with all that it starts. It is readable when the whole tree has ended."""

    def fileno(self) -> int: ...

    def exit_code(self) -> int | None: ...

    def terminate(self) -> None: ...


# From a batch's folder, the observer asked for, and the descriptors for reports, output, requests.
Starter = Callable[[Path, str, Sequence[int]], Process]


class Listener(Protocol):
    """Called from the host's thread."""

    def output(self, task: Task, text: bytes) -> None: ...

    def debugging(self) -> None: ...

    def filed(self, filed: Sequence[Filed]) -> None: ...


@dataclass(frozen=True)
class Services:
    specs: SpecWriter
    filer: Filer
    secrets: list[bytes] = field(default_factory=lambda: list(map(os.fsencode, secret_values())))


class Host:
    def __init__(
        self,
        services: Services,
        tasks: Sequence[Task],
        attempts: Mapping[int, int],
        listener: Listener,
        setting: m.Setting | None = None,
    ) -> None:
        self._services = services
        self._tasks = tasks
        self._attempts = attempts
        self._listener = listener
        self._setting = setting or m.Setting()
        self._store = services.filer.store
        self._folder = self._store.scratch / os.urandom(6).hex()
        self._outputs = self._store.local / "outputs" / self._folder.name
        self._keep_outputs = False
        self._supply = Supply(self._store, self._folder, {task.index: task for task in tasks})
        self._marker = b"\0" + os.urandom(12).hex().encode() + b"\0"
        self._output = Output(self._marker, self._on_lines)
        self._buffer = bytearray()
        self._reports: deque[m.TaskReport] = deque()
        self._reported = 0
        self._filed = 0
        self._succeeded = 0
        self._task_began = time.monotonic()
        self._limit: float | None = None
        self._ending = False
        self._timed_out: int | None = None  # the position of the task that did
        self._aborted = False

    def abort(self) -> None:
        """From any thread."""
        self._aborted = True

    def run(self, start: Starter) -> None:
        try:
            self._folder.mkdir()
            spec = self._services.specs.write(
                self._tasks, self._attempts, self._outputs, self._marker
            )
            spec.setting = self._setting
            (self._folder / m.SPEC_FILE).write_bytes(pickle.dumps(spec, pickle.HIGHEST_PROTOCOL))
            with checkpoints_kept(self._store.checkpoints, self._tasks, self._unfinished):
                # A rootless container engine starts setuid programs, which tracing would break.
                self._supervise(start, "python" if self._setting.container else spec.observe)
        except (StepwellError, OSError) as error:
            self._fail_current(failures.from_error(error))
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            if not self._keep_outputs:
                shutil.rmtree(self._outputs, ignore_errors=True)

    def _unfinished(self) -> Sequence[Task]:
        return self._tasks[self._succeeded : self._reported + 1]

    def _supervise(self, start: Starter, observe: str) -> None:
        kills = failures.memory_kills()
        with ExitStack() as ours:
            with ExitStack() as theirs:
                reports, output = os.pipe(), os.pipe()
                requests = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
                for stack, end in ((ours, 0), (theirs, 1)):
                    stack.callback(os.close, reports[end])
                    stack.callback(os.close, output[end])
                    stack.enter_context(requests[end])
                process = start(
                    self._folder, observe, [reports[1], output[1], requests[1].fileno()]
                )
            self._follow(process, reports[0], output[0], requests[0])
        code = process.exit_code()
        self._file(ended=True)
        if self._timed_out == self._filed and self._limit:
            self._fail_current(failures.timed_out(self._limit))
        elif not self._ending and self._timed_out is None and not self._aborted:
            self._fail_current(failures.from_exit(code, failures.memory_kills() > kills))

    def _follow(self, process: Process, reports: int, output: int, requests: socket.socket) -> None:
        readers: dict[int, Callable[[bytes], None]] = {
            reports: self._on_reports,
            output: self._output.feed,
        }
        with selectors.PollSelector() as selector:
            for source in (process, reports, output, requests):
                selector.register(source, selectors.EVENT_READ)
            for descriptor in readers:
                os.set_blocking(descriptor, False)
            while True:
                ready = [key.fileobj for key, _ in selector.select(self._patience())]
                ended = process in ready
                for descriptor in [each for each in readers if ended or each in ready]:
                    if not _drain(descriptor, readers[descriptor], ended):
                        selector.unregister(descriptor)
                        del readers[descriptor]
                if ended:
                    return
                if requests in ready:
                    self._on_request(requests)
                if self._must_end():
                    process.terminate()
                self._file(ended=False)

    def _patience(self) -> float:
        if self._limit is None or self._timed_out is not None or self._ending:
            return _POLL_SECONDS
        return max(0, min(_POLL_SECONDS, self._task_began + self._limit - time.monotonic()))

    def _must_end(self) -> bool:
        overdue = self._limit is not None and time.monotonic() - self._task_began >= self._limit
        if overdue and self._timed_out is None and not self._ending:
            self._timed_out = self._reported
        return self._aborted or self._timed_out is not None

    def _on_reports(self, data: bytes) -> None:
        self._buffer += data
        for message in m.take_frames(self._buffer):
            self._task_began = time.monotonic()
            if isinstance(message, m.Started):
                self._limit = self._tasks[0].call.node.options.timeout
            elif isinstance(message, m.Debugging):
                self._limit = None
                self._listener.debugging()
            # What a task says once it has been told to end isn't its result.
            elif (
                isinstance(message, m.TaskReport) and self._timed_out is None and not self._aborted
            ):
                self._reports.append(message)
                self._reported += 1
                self._ending = message.last

    def _on_request(self, requests: socket.socket) -> None:
        data, descriptors, _, _ = socket.recv_fds(requests, _BLOCK, 1)
        for request in m.take_frames(bytearray(data)):
            assert isinstance(request, m.Fetch)
            self._supply.answer(request, descriptors[0])

    def _on_lines(self, position: int, text: bytes) -> None:
        last = self._reported - 1 if self._ending else len(self._tasks) - 1
        self._listener.output(self._tasks[min(position, last)], self._blanked(text))

    def _blanked(self, text: bytes) -> bytes:
        for secret in self._services.secrets if text else ():
            text = text.replace(secret, b"***")
        return text

    def _file(self, ended: bool) -> None:
        """The last task is filed once nothing that it started can write any more."""
        done: list[tuple[Task, m.TaskReport, bytes]] = []
        while self._reports and (ended or (self._output.finished and not self._reports[0].last)):
            report = self._reports.popleft()
            log = self._output.finished.popleft() if self._output.finished else b""
            log += self._output.rest() if report.last else b""
            done.append((self._tasks[self._filed + len(done)], report, self._blanked(log)))
        if done:
            filed = self._services.filer.file(done, self._folder, self._supply)
            self._filed += len(done)
            self._succeeded += sum(each.report.outcome != "failed" for each in filed)
            for each in filed:
                if each.result and each.report.used_checkpoint:
                    self._store.checkpoints.discard(checkpoint_name(each.task))
            self._keep_outputs = self._keep_outputs or any(each.names_output_dir for each in filed)
            self._listener.filed(filed)
        if ended and self._aborted:
            self._output.rest()

    def _fail_current(self, failure: Failure) -> None:
        if self._filed < len(self._tasks):
            task = self._tasks[self._filed]
            report = m.TaskReport(task.index, "failed", time.monotonic() - self._task_began)
            report.failure = failure
            log = b"".join(self._output.finished) + self._output.rest()
            self._listener.filed([Filed(task, report, self._blanked(log))])


def _drain(descriptor: int, take: Callable[[bytes], None], fully: bool) -> bool:
    """Pass on what is in a pipe. False once it is closed."""
    try:
        while data := os.read(descriptor, _BLOCK):
            take(data)
            if not fully:
                return True
    except BlockingIOError:
        return True
    return False
