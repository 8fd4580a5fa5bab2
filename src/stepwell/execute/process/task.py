"""The task process: runs a batch's tasks in turn, for as long as none leaves a trace."""

import errno
import inspect
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from stepwell.authoring.actions import action_of
from stepwell.authoring.binding import caller
from stepwell.authoring.context import enter_task
from stepwell.authoring.control import Skip
from stepwell.authoring.data import Data
from stepwell.authoring.listing import Listing
from stepwell.execute import failures
from stepwell.execute import messages as m
from stepwell.execute.logbook import LogbookFile
from stepwell.execute.process import streams
from stepwell.execute.process.announcing import announce_secret_variables
from stepwell.execute.process.changes import Changes
from stepwell.execute.process.ending import Ending
from stepwell.execute.process.entering import failing_batch
from stepwell.execute.process.randomness import Generators
from stepwell.execute.process.scope import Links, RunningTask
from stepwell.execute.process.traces import ContaminationCheck
from stepwell.execute.resources import apply_variables
from stepwell.fingerprint.code.reader import CodePrint, CodeReader
from stepwell.fingerprint.code.sources import loaded_sources
from stepwell.fingerprint.files import FileDigests
from stepwell.loading.program import Program
from stepwell.loading.tracer import GraphTracer
from stepwell.model.errors import DamagedError, StepwellError
from stepwell.model.records import DriverIdentity
from stepwell.model.urls import is_url
from stepwell.model.values import HELD, JSON, Value
from stepwell.observe.footprint import FileState
from stepwell.observe.supervise import Observer
from stepwell.observe.watch import Watch, project_at, reopen_inherited
from stepwell.reuse.tasks import places
from stepwell.store.encoding.packing import Packer, unpack
from stepwell.store.objects import object_path
from stepwell.store.store import concealer

# A warning is shown once for each place, until Python believes that the filters have changed.
_forget_warnings: Callable[[], None] = getattr(warnings, "_filters_mutated", lambda: None)


class Launch(NamedTuple):
    """Where a task process finds its batch, and its descriptors."""

    folder: Path
    observer: Observer
    reports: int
    output: int
    requests: int
    terminal: tuple[int, int]
    keeper: DriverIdentity


def run_batch(program: Program, launch: Launch) -> NoReturn:
    """Expects the output to be redirected already."""
    for descriptor in (launch.reports, launch.output, launch.requests, *launch.terminal):
        os.set_inheritable(descriptor, False)
    reopen_inherited(launch.terminal)
    batch = pickle.loads((launch.folder / m.SPEC_FILE).read_bytes())
    with failing_batch(launch.reports, batch):
        program.enter(batch.callee)
    # bash looks for OLDPWD as it starts, which would make a read of where the user was before.
    os.environ["PWD"] = os.environ["OLDPWD"] = os.getcwd()
    # The arguments may hold secrets, and a killed run leaves this folder behind.
    os.truncate(launch.folder / m.SPEC_FILE, 0)
    apply_variables(batch.setting.variables)
    announce_secret_variables(launch.output)
    try:
        _TaskProcess(program, batch, launch).run()
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
        os.write(2, b"The step closed a descriptor of Stepwell's. Close only your own.\n")
        os._exit(1)
    os._exit(0)


class _TaskProcess:
    def __init__(self, program: Program, batch: m.BatchSpec, launch: Launch) -> None:
        self._program, self._batch, self._launch = program, batch, launch
        self._pid = os.getpid()
        self._inherited_sources = {} if batch.callee.pickled else loaded_sources()
        self._function = program.function(batch.callee)
        self._call = caller(self._function)
        self._generators = Generators(batch.seeds)
        self._drifted: list[str] = []
        self._traces: ContaminationCheck | None = None
        self._descriptors = batch.descriptors
        self._study_code()
        self._watch = Watch(
            root=program.root,
            journal=launch.folder / m.JOURNAL_FILE,
            observer=launch.observer,
            own=list(map(Path, batch.own)),
        )
        self._watch.surround_imports(self._generators)
        if self._traces:
            self._watch.surround_imports(self._traces.ambience)
        self._links = Links(launch.folder, launch.requests, self._watch.muted)
        self._packer = Packer(str(program.root), launch.folder, self._external)
        self._changes = Changes(self._function, batch.code)
        self._watch.surround_imports(self._changes)
        self._logbook = LogbookFile(launch.folder, launch.keeper)
        self._debugged = self._has_called = False
        terminal = launch.terminal if batch.interactive else None
        streams.route_breakpoints(terminal, self._enter_debugger, self._watch.muted)
        self._ending = Ending(self._watch, program.root)

    def run(self) -> None:
        self._send(m.Started())
        while self._run_batch() and (batch := m.read_frame(self._launch.reports)):
            self._batch = batch
        self._ending.leave()

    def _run_batch(self) -> bool:
        """True if the process is fit for another."""
        batch = self._batch
        for task in batch.tasks:
            report = self._run_task(task)
            is_wanted = task is not batch.tasks[-1] or (batch.stays and report.was_brief)
            report.last = not (is_wanted and self._can_go_on(task, report))
            streams.flush_all()
            m.write_all(self._launch.output, batch.marker)
            self._send(report)
            if report.last:
                return False
        return True

    def _study_code(self) -> None:
        """Fingerprint the code here too, if it was loaded again or several tasks will share it."""
        batch = self._batch
        if not action_of(self._function).is_python or batch.expands:
            return
        if not (batch.stays or batch.callee.pickled):
            return
        found = self._fingerprint(concealer(batch.salt) if batch.callee.pickled else str)
        if batch.callee.pickled:
            self._descriptors = list(found.descriptors)
            changed = found.differences(batch.code, has_script=self._program.entry is None)
            self._drifted = [name.partition(":")[2] for name in changed]
        if batch.stays:
            self._traces = ContaminationCheck(self._function, found)

    def _fingerprint(self, conceal: Callable[[str], str]) -> CodePrint:
        root, own = self._program.root, list(map(Path, self._batch.own))
        state = FileState(root, FileDigests(None), conceal, own).state
        reads = self._program.import_reads
        reader = CodeReader(project_at(root), conceal=conceal, import_reads=reads, state=state)
        return reader.fingerprint(self._function)

    def _can_go_on(self, task: m.TaskSpec, report: m.TaskReport) -> bool:
        if report.failure and report.used_checkpoint:  # the host needs this task's logbook
            return False
        if any(value.codec == HELD for value in self._batch.fixed.values()):
            return False
        return self._traces is not None and not self._traces.are_left_by(
            report, task.item, self._scope.is_used
        )

    def _run_task(self, task: m.TaskSpec) -> m.TaskReport:
        batch = self._batch
        arguments = batch.fixed
        if task.item is not None:
            arguments = {batch.item_parameter: task.item, **arguments}
        data = places(arguments)
        self._scope = RunningTask(batch, task, self._links)
        report = m.TaskReport(task.index, "done", began=time.time(), drifted=self._drifted)
        enter_task(self._scope)
        self._generators.begin(task.stream)
        _forget_warnings()
        declared = [d.location for d in data.values() if d.location and not is_url(d.location)]
        # A job reads the data that was shipped in its own copy of the project.
        shipped = (d.origin for d in data.values() if d.origin and not is_url(d.origin))
        declared += (os.path.join(batch.root, each) for each in shipped)
        self._logbook.begin(batch, task, declared, [d.origin or d.location for d in data.values()])
        began = time.perf_counter()
        self._watch.begin(
            declared=declared,
            env=batch.env,
            mentioned=self._mentioned(arguments),
            modules=batch.modules,
            inherited=self._descriptors,
        )
        try:
            try:
                self._execute(arguments, task, report)
            finally:
                self._leave_if_forked()
                report.observation = report.observation or self._ending.end()
        except Skip as skip:
            report.outcome, report.skip_reason = "skipped", str(skip.reason)
        except BaseException as error:
            report.outcome, report.failure = "failed", failures.from_error(error)
        report.seconds = time.perf_counter() - began
        report.watched_seconds = report.observation.watched_seconds if report.observation else 0
        self._scope.add_notes(report)
        drawn = self._generators.end()
        report.noted += drawn
        if report.graph:
            report.graph.used_generators = [name for kind, name in drawn if kind == "stream"]
        report.sources = dict(loaded_sources().items() - self._inherited_sources.items())
        report.debugged = self._debugged
        return report

    def _execute(self, arguments: dict[str, Value], task: m.TaskSpec, report: m.TaskReport) -> None:
        scope = self._scope
        live = scope.load(arguments, self._locate, self._held)
        self._generators.share_arguments(live)
        if self._batch.expands:
            shared = self._generators.shared_objects()
            tracer = GraphTracer(
                self._program, self._launch.folder, scope.handed_on, shared, scope.anchors
            )
            states, callee = self._program.states, self._batch.callee
            with states.recording_dynamic(callee, self._function, live.values()):
                report.graph = tracer.trace(lambda: self._call(live), live)
                report.graph.left = states.changes_by_now()
            return
        # Muting stops the process twice. Only its first look at the values may load anything.
        with nullcontext() if self._has_called else self._watch.muted():
            self._changes.begin(live, self._batch.watched, task.index if task.item else None)
        self._has_called = True
        result = self._call(live)
        if inspect.iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        self._leave_if_forked()
        if isinstance(result, Skip):
            raise StepwellError("the step returned sw.Skip", "Write `raise sw.Skip(...)`.")
        if isinstance(result, Listing):
            result = list(result)
        report.observation = self._ending.end()
        report.effects = self._changes.end(result)
        self._generators.after_call()
        self._packer.anchors = scope.anchors()
        self._packer.contains_root, self._packer.generators = False, []
        report.value = self._packer.pack(result)
        report.contains_root = self._packer.contains_root

    def _held(self, part: Value) -> object:
        if part.size >= len(self._program.held):
            raise StepwellError(
                f"a {part.summary} can't be sent to the step's process: {part.unhashable}",
                "Make it inside the step, and pass only its settings.",
            )
        return self._program.held[part.size]

    def _external(self, part: object) -> Value | None:
        return self._scope.handed_on(part) if isinstance(part, Data) else None

    def _locate(self, digest: str) -> Path:
        path = Path(self._batch.objects, object_path(digest))
        if not os.access(path, os.F_OK):
            raise DamagedError(f"the stored object {path} has just been removed")
        return path

    def _mentioned(self, arguments: dict[str, Value]) -> list[str]:
        """Texts that the fallback observer takes for paths that native code may read."""
        if self._launch.observer == "kernel":
            return []
        found = list(self._batch.mentioned)
        for part in (part for value in arguments.values() for part in value.walk()):
            if part.codec == JSON:
                found += _texts_in(unpack(part, self._locate, repr))
            else:
                found += part.texts
        return found

    def _leave_if_forked(self) -> None:
        """A step that forks and returns in both processes must still report once."""
        if os.getpid() != self._pid:
            streams.flush_all()
            os._exit(0)

    def _enter_debugger(self) -> None:
        self._debugged = True
        self._send(m.Debugging())

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):
            m.write_all(self._launch.reports, m.frame(message))


def _texts_in(plain: Any) -> Iterator[str]:
    if isinstance(plain, str):
        yield plain
    elif isinstance(plain, list | dict):
        for member in plain.values() if isinstance(plain, dict) else plain:
            yield from _texts_in(member)
