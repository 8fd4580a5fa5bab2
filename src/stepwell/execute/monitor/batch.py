"""Runs one batch: starts its task process, follows it, and files what each task did."""

import math
import os
import select
import shutil
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol

from stepwell.execute import failures
from stepwell.execute import messages as m
from stepwell.execute.monitor import terminal
from stepwell.execute.monitor.blanking import Blanker
from stepwell.execute.monitor.channels import BLOCK, Starter, TaskChannels
from stepwell.execute.monitor.checkpoint_finder import CheckpointFinder
from stepwell.execute.monitor.inputs import InputFetcher
from stepwell.execute.monitor.live_metrics import INTERVAL_SECONDS, LiveMetrics
from stepwell.execute.monitor.missing import fail_if_missed_neighbour
from stepwell.execute.monitor.output import Output
from stepwell.execute.monitor.results import ResultRecorder, TaskOutcome
from stepwell.execute.monitor.specs import SpecWriter
from stepwell.execute.monitor.standby import IdleProcessPool, kind_of
from stepwell.execute.monitor.unfinished import UnfinishedWork
from stepwell.model.attempts import Remains
from stepwell.model.errors import StepwellError
from stepwell.model.records import Failure
from stepwell.model.secrecy import secret_values
from stepwell.observe import outside_signals
from stepwell.reuse.tasks import Task

_POLL_SECONDS = 0.2
_GATHER_MILLISECONDS = 4
_FEW_TASKS = 8

_Reader = tuple[Callable[[], bytes], Callable[[bytes], None]]


class Listener(Protocol):
    """Called from the host's thread."""

    def output(self, task: Task, text: bytes) -> None: ...

    def debugging(self) -> None: ...

    def filed(self, filed: Sequence[TaskOutcome]) -> None: ...

    def stopped(self, task: Task, remains: Remains) -> None:
        """The task was told to end, and has left this."""


class Services:
    """What all the hosts of a run or a job share."""

    def __init__(self, specs: SpecWriter, filer: ResultRecorder) -> None:
        self.specs, self.filer = specs, filer
        self.finder = CheckpointFinder(filer)
        self.secrets = secret_values()


class BatchMonitor:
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
        self._outputs = self._store.local / "outputs" / os.urandom(6).hex()
        self._marker = b"\0" + os.urandom(12).hex().encode() + b"\0"
        self._blanker = Blanker(services.secrets, tasks)
        self._output = Output(self._marker, self._on_lines, self._blanker.log)
        self._work = UnfinishedWork(self._store, self._say)
        self._buffer = bytearray()
        self._reports: deque[m.TaskReport] = deque()
        self._reported = 0
        self._filed = 0
        self._brief = 0
        self._task_began = terminal.clock()
        self._limit: float | None = None
        self._ending = False
        self._timed_out: int | None = None  # the position of the task that did
        self._aborted = False
        self._is_started = False
        self._live_metrics: LiveMetrics | None = None

    def abort(self) -> None:
        """From any thread."""
        self._aborted = True

    def run(self, start: Starter, standby: IdleProcessPool | None = None) -> None:
        """With `standby`, the process may come from an earlier batch and serve a later one."""
        try:
            services, tasks, outputs = self._services, self._tasks, self._outputs
            found = self._work.checkpoints = services.finder.checkpoints(tasks, outputs, self._say)
            outputs = self._outputs = found[tasks[0].index].outputs
            spec = services.specs.write(tasks, self._attempts, found, outputs, self._marker)
            spec.setting = self._setting
            self._run(spec, start, standby)
        except (StepwellError, OSError) as error:
            self._fail_current(failures.from_error(error))
        finally:
            self._work.close()
            if not self._work.is_stranded and os.path.lexists(self._outputs):
                shutil.rmtree(self._outputs, ignore_errors=True)  # at once, as a retry may want it
            self._blanker.close()
            if self._live_metrics:
                self._live_metrics.close()

    def _run(self, spec: m.BatchSpec, start: Starter, standby: IdleProcessPool | None) -> None:
        kind = kind_of(spec)
        spec.stays = len(spec.tasks) > 1 or bool(standby and standby.is_worthwhile(kind, spec))
        while (lines := standby.take(kind) if standby else None) and not lines.hand_over(spec):
            lines.close()
        folder = lines.folder if lines else self._store.scratch / os.urandom(6).hex()
        self._services.filer.claims.begin(folder)
        if lines:
            self._begin()
        else:
            lines = TaskChannels(start, folder, spec)
        with ExitStack() as holding:
            if standby:
                holding.callback(lambda: standby.give_back(kind, lines, self._brief, spec.stays))
            else:
                holding.callback(lines.close)
            holding.callback(self._services.filer.claims.end, folder)
            self._supervise(lines, holding.close)

    def _say(self, task: Task, text: str) -> None:
        """Add a line to the task's log in this run. Its stored result doesn't get the line."""
        self._listener.output(task, self._blanker.log(os.fsencode(f"[Stepwell] {text}\n")))

    def _supervise(self, lines: TaskChannels, release: Callable[[], None]) -> None:
        self._folder = lines.folder
        self._blanker.follow(lines.folder / m.JOURNAL_FILE)
        tasks = {task.index: task for task in self._tasks}
        self._supply = InputFetcher(self._store, lines.folder, tasks, self._services.filer.present)
        self._work.follow(lines.folder, self._supply.reads)
        self._follow(lines)
        code = 0 if lines.is_waiting else lines.exit_code()
        filed = self._file(ended=True)
        self._services.filer.claims.end(lines.folder, goes_on=lines.is_waiting)
        if lines.is_waiting:
            release()  # before the news starts the next call, which may want this process
        self._tell(filed)
        if self._aborted:
            self._output.rest()
            self._stop_current()
        elif self._timed_out == self._filed and self._limit:
            self._fail_current(failures.timed_out(self._limit))
        elif self._filed < len(self._tasks) and not (self._ending or self._timed_out is not None):
            self._fail_current(failures.from_exit(code, failures.memory_kills() > lines.kills))

    def _follow(self, lines: TaskChannels) -> None:
        """Until the process has ended, or waits for another batch."""
        process, requests = lines.process.fileno(), lines.requests.fileno()
        readers: dict[int, _Reader] = {
            lines.reports.fileno(): (lines.read_reports, self._on_reports),
            lines.output: (lines.read_output, self._output.feed),
        }
        poll = select.poll()
        for descriptor in (process, requests, *readers):
            poll.register(descriptor, select.POLLIN)
        while True:
            ready = dict(poll.poll(math.ceil(self._patience() * 1000)))
            if requests in ready and process not in ready:
                self._on_request(lines)
            for descriptor, reader in list(readers.items()):
                over = process in ready or self._is_through()
                if (over or descriptor in ready) and not _drain(*reader, fully=over):
                    poll.unregister(descriptor)
                    del readers[descriptor]
            if process in ready or self._is_through():
                lines.is_waiting = process not in ready
                return
            if self._must_end():
                lines.process.terminate()
            self._tell(self._file(ended=False))
            self._let_reports_gather(lines)
            if self._is_started and terminal.clock() - self._task_began > INTERVAL_SECONDS:
                self._follow_long_task()

    def _is_through(self) -> bool:
        """Whether the process has done all tasks, and is fit for more."""
        return self._reported == len(self._tasks) and not self._ending

    def _follow_long_task(self) -> None:
        self._work.keep_saving()
        task = self._tasks[0]
        if not self._live_metrics and task.call.node.kind == "step":
            notes, join = (
                self._folder / m.NOTES_FILE,
                self._work.checkpoints[task.index].all_metrics,
            )
            self._live_metrics = LiveMetrics(self._store, task.folder, notes, self._marker, join)

    def _let_reports_gather(self, lines: TaskChannels) -> None:
        """Waking for each of many brief tasks would cost more than they do."""
        if self._brief and len(self._tasks) - self._reported > _FEW_TASKS:
            urgent = select.poll()
            for source in (lines.process, lines.requests):
                urgent.register(source, select.POLLIN)
            urgent.poll(_GATHER_MILLISECONDS)

    def _patience(self) -> float:
        if self._limit is None or self._timed_out is not None or self._ending:
            return _POLL_SECONDS
        return max(0, min(_POLL_SECONDS, self._task_began + self._limit - terminal.clock()))

    def _must_end(self) -> bool:
        overdue = self._limit is not None and terminal.clock() - self._task_began >= self._limit
        if overdue and self._timed_out is None and not self._ending:
            self._timed_out = self._reported
        return self._aborted or self._timed_out is not None

    def _begin(self) -> None:
        self._is_started, self._task_began = True, terminal.clock()
        self._limit = self._tasks[0].call.node.options.timeout

    def _on_reports(self, data: bytes) -> None:
        self._buffer += data
        messages = list(m.take_frames(self._buffer))
        has_report = any(isinstance(message, m.TaskReport) for message in messages)
        received = outside_signals.take(self._folder) if has_report else None
        for message in messages:
            self._task_began = terminal.clock()
            if isinstance(message, m.Started):
                self._begin()
            elif isinstance(message, m.Debugging):
                self._limit = None
                self._listener.debugging()
            # What a task says once it has been told to end isn't its result.
            elif (
                isinstance(message, m.TaskReport) and self._timed_out is None and not self._aborted
            ):
                if received and message.outcome != "failed":
                    message.outcome, message.failure = "failed", _signalled(received.name)
                self._reports.append(message)
                self._reported += 1
                self._ending = message.last
                self._brief = self._brief + 1 if message.was_brief else 0

    def _on_request(self, lines: TaskChannels) -> None:
        data, (reply,), _, _ = socket.recv_fds(lines.requests, BLOCK, 1)
        (request,) = m.take_frames(bytearray(data))
        assert isinstance(request, m.Fetch | m.Metrics)
        if isinstance(request, m.Fetch) and request.url:
            (lines.folder / m.FETCHED_FILE).touch()
        self._supply.answer(request, reply)

    def _on_lines(self, position: int, text: bytes) -> None:
        last = self._reported - 1 if self._ending else len(self._tasks) - 1
        self._listener.output(self._tasks[min(position, last)], text)

    def _file(self, ended: bool) -> list[TaskOutcome]:
        """The last task is filed once nothing that it started can write any more."""
        done: list[tuple[Task, m.TaskReport, bytes]] = []
        while self._reports and (ended or self._can_be_filed(self._reports[0])):
            report = self._reports.popleft()
            log = self._output.finished.popleft() if self._output.finished else b""
            log += self._output.rest() if report.last else b""
            self._blanker.report(report)
            self._work.add_earlier(report)
            fail_if_missed_neighbour(report, self._supply)
            done.append((self._tasks[self._filed + len(done)], report, log))
        filed = self._services.filer.file(done, self._folder, self._supply) if done else []
        self._filed += len(done)
        for each in filed:
            self._work.settle(each)
        return filed

    def _tell(self, filed: Sequence[TaskOutcome]) -> None:
        if filed:
            self._listener.filed(filed)

    def _can_be_filed(self, report: m.TaskReport) -> bool:
        is_last = report.last or report.index == self._tasks[-1].index
        return bool(self._output.finished) and not is_last

    def _fail_current(self, failure: Failure) -> None:
        if self._filed < len(self._tasks):
            task = self._tasks[self._filed]
            report = m.TaskReport(task.index, "failed", terminal.clock() - self._task_began)
            report.failure = failure
            log = b"".join(self._output.finished) + self._output.rest()
            filed = TaskOutcome(task, report, log)
            if task.index in self._work.checkpoints:
                self._work.settle(filed)
            self._listener.filed([filed])

    def _stop_current(self) -> None:
        if self._filed < len(self._tasks):
            task = self._tasks[self._filed]
            self._listener.stopped(task, self._work.salvage(task))


def _signalled(name: str) -> Failure:
    return Failure("crash", f"it was sent {name} from outside, so its work may be unfinished")


def _drain(read: Callable[[], bytes], take: Callable[[bytes], None], fully: bool) -> bool:
    """Pass on what has come down a line. False once it is closed."""
    try:
        while data := read():
            take(data)
            if not fully:
                return True
    except BlockingIOError:
        return True
    return False
