"""The task process: it runs a batch's tasks in turn, for as long as none contaminates it.

It is a fork of its supervisor. Where a fork might hang, it becomes a fresh interpreter first, and
imports the project again.
"""

import errno
import inspect
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

from stepwell.authoring.actions import action_of
from stepwell.authoring.context import Skip, enter_task
from stepwell.authoring.data import Data
from stepwell.authoring.listing import Listing
from stepwell.authoring.signatures import caller
from stepwell.execute import failures
from stepwell.execute import messages as m
from stepwell.execute.executor import DebuggerStarted
from stepwell.execute.process import streams
from stepwell.execute.process.announcements import announce_secret_variables
from stepwell.execute.process.effects import EffectTracker
from stepwell.execute.process.ending import TaskEnding
from stepwell.execute.process.exit_handlers import second_import
from stepwell.execute.process.interpreter import InterpreterState
from stepwell.execute.process.randomness import SharedGenerators
from stepwell.execute.process.scope import MonitorLink, RunningTask
from stepwell.execute.process.usage import FunctionUsage
from stepwell.execute.resources import apply_variables
from stepwell.fingerprint.code.hidden_state import keeps_no_state
from stepwell.fingerprint.code.reader import CodeFingerprint, CodeReader
from stepwell.fingerprint.code.sources import imported_count, loaded_sources, pin_sources
from stepwell.fingerprint.files import FileDigests
from stepwell.fingerprint.generators import project_modules
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state import imports
from stepwell.libraries import adapter_for, loaded_adapters
from stepwell.loading.program import Program, load_entry, name_script
from stepwell.loading.tracer import GraphTracer
from stepwell.model.debug import VARIABLE, stop_debugging
from stepwell.model.errors import DamagedError, StepwellError
from stepwell.model.records import DriverIdentity
from stepwell.model.tasks import TaskOutcome, TaskSpec
from stepwell.model.urls import is_url
from stepwell.model.values import HELD, JSON, Value
from stepwell.observe.process_tree import Observer
from stepwell.observe.watch import StepObserver, project_at, reopen_inherited
from stepwell.reuse.footprint import FileState
from stepwell.reuse.kinds import DataLocation, PathType, RandomDraw, RandomSeed, Variable
from stepwell.reuse.tasks import places
from stepwell.store.encoding.packer import Packer, unpack
from stepwell.store.format import object_path
from stepwell.store.store import concealer
from stepwell.store.trees import spells_root

# A warning is shown once for each place, until Python believes that the filters have changed.
_forget_warnings: Callable[[], None] = getattr(warnings, "_filters_mutated", lambda: None)
_MOST_IN_SWEEP = 16
_BOOT = (
    "import pickle, sys; start = open(sys.argv[1], 'rb'); sys.path[:] = pickle.load(start); "
    "from stepwell.execute.process.task import resume; resume(start)"
)


class ProcessSetup(NamedTuple):
    """What a supervisor hands to a task process: where its batch lies, and its descriptors."""

    folder: Path
    observer: Observer
    reports: int
    output: int
    requests: int
    terminal: tuple[int, int]  # These are the driver's input and errors, for a debugger.
    supervisor: DriverIdentity

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.reports, self.output, self.requests, *self.terminal


def run_batch(program: Program, setup: ProcessSetup) -> NoReturn:
    """Be the task process. The caller has already redirected the output."""
    for descriptor in setup.descriptors:
        os.set_inheritable(descriptor, False)
    reopen_inherited(setup.terminal)
    batch = pickle.loads((setup.folder / m.SPEC_FILE).read_bytes())
    with _failing_batch(setup.reports, batch):
        program.enter(batch.callee)
    # bash looks for OLDPWD as it starts, which would make a read of where the user was before.
    os.environ["PWD"] = os.environ["OLDPWD"] = os.getcwd()
    # The arguments may hold secrets, and a killed run leaves this folder behind.
    os.truncate(setup.folder / m.SPEC_FILE, 0)
    # Otherwise the variable would reach the step's programs, and could end up in its result.
    os.environ.pop(VARIABLE, None)
    apply_variables(batch.setting.variables)
    announce_secret_variables(setup.output)
    try:
        _TaskProcess(program, batch, setup).run()
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
        os.write(2, b"The step closed a descriptor of Stepwell's. Close only your own.\n")
        os._exit(1)
    os._exit(0)


class _TaskProcess:
    """Calls the step for each task under the observer, encodes its value, and sends a report."""

    def __init__(self, program: Program, batch: m.BatchSpec, setup: ProcessSetup) -> None:
        self._program, self._batch, self._setup = program, batch, setup
        self._pid = os.getpid()
        self._inherited_sources = {} if batch.callee.pickled else loaded_sources()
        self._function = program.function(batch.callee)
        self._call = caller(self._function)
        self._generators = SharedGenerators(batch.call.node.sharing.seeds)
        self._drifted: list[str] = []  # These parts of the code differ from the driver's.
        self._contamination: ContaminationCheck | None = None
        self._descriptors = batch.descriptors
        self._study_code()
        self._watch = StepObserver(
            root=program.root,
            journal=setup.folder / m.JOURNAL_FILE,
            observer=setup.observer,
            own=list(map(Path, batch.own)),
        )
        self._watch.surround_imports(self._generators)
        if self._contamination:
            self._watch.surround_imports(self._contamination.interpreter)
        is_fork = not batch.callee.pickled
        self._usage = FunctionUsage(self._function, batch.candidates, is_fork=is_fork)
        self._link = MonitorLink(setup.folder, setup.requests, self._watch.muted)
        self._packer = Packer(str(program.root), setup.folder, self._external)
        self._effects = EffectTracker(self._function, batch.code)
        self._watch.surround_imports(self._effects)
        self._logbook = m.LogbookWriter(setup.folder, setup.supervisor)
        self._debugged = self._has_called = False
        terminal = setup.terminal if batch.interactive else None
        streams.route_breakpoints(terminal, self._enter_debugger, self._watch.muted)
        self._ending = TaskEnding(self._watch, program.root)

    def run(self) -> None:
        self._send(m.ProcessReady())
        while self._run_batch() and (batch := m.read_frame(self._setup.reports)):
            self._batch = batch
        self._ending.leave()

    def _run_batch(self) -> bool:
        """Run the current batch, and tell whether the process is fit for another."""
        batch = self._batch
        for task in batch.tasks:
            report = self._run_task(task)
            is_wanted = task is not batch.tasks[-1] or (batch.stays and report.was_brief)
            report.last = not (is_wanted and self._can_go_on(task, report))
            streams.flush_all()
            m.write_all(self._setup.output, batch.marker)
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
            self._contamination = ContaminationCheck(self._function, found)

    def _fingerprint(self, conceal: Callable[[str], str]) -> CodeFingerprint:
        root, own = self._program.root, list(map(Path, self._batch.own))
        state = FileState(root, FileDigests(None), conceal, own).state
        reads = self._program.import_reads
        reader = CodeReader(project_at(root), conceal=conceal, import_reads=reads, state=state)
        return reader.fingerprint(self._function)

    def _can_go_on(self, task: TaskSpec, report: m.TaskReport) -> bool:
        if report.outcome.failure and report.used_checkpoint:  # The monitor needs its logbook.
            return False
        # A sweep's next item may use other functions, which only a process of its own can show.
        is_sweep = task.index < _MOST_IN_SWEEP or not report.was_brief
        if is_sweep and 0 < len(report.idle) < len(self._batch.candidates):
            return False
        given = self._batch.call.arguments_with(task.item).values()
        if any(each.codec == HELD or not all(map(keeps_no_state, each.modules)) for each in given):
            return False
        if (seen := report.observation) and seen.has_read:
            used = {*self._batch.modules, *seen.libraries, *(n for e in given for n in e.modules)}
            # The check below knows no cache in the code that an argument brings.
            has_code = any(each.definitions for each in given)
            if has_code or any(adapter_for(name).caches_files for name in used):
                return False
        return self._contamination is not None and not self._contamination.is_contaminated_by(
            report, task.item, self._scope.is_used
        )

    def _run_task(self, task: TaskSpec) -> m.TaskReport:
        batch = self._batch
        arguments = batch.call.arguments_with(task.item)
        data = places(arguments)
        self._scope = RunningTask(batch, task, self._link)
        outcome = TaskOutcome(task.index, "done", task.attempt)
        report = m.TaskReport(outcome, began=time.time(), drifted=self._drifted)
        self._referred: list[tuple[str, str]] = []
        enter_task(self._scope)
        self._generators.begin(task.stream)
        _forget_warnings()
        declared = [each.local_path for each in data.values() if each.local_path]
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
            is_native=batch.is_native,
        )
        try:
            try:
                self._execute(arguments, task, report)
            finally:
                self._leave_if_forked()
                report.observation = report.observation or self._ending.end()
        except Skip as skip:
            outcome.status, report.skip_reason = "skipped", str(skip.reason)
        except BaseException as error:
            outcome.fail(failures.from_error(error))
        outcome.seconds = time.perf_counter() - began
        outcome.watched_seconds = report.observation.watched_seconds if report.observation else 0
        self._scope.add_notes(report)
        drawn = self._generators.end()
        report.noted += *drawn, *self._referred
        if outcome.graph:
            used = [name for kind, name in drawn if kind == RandomDraw.name]
            outcome.graph.used_generators = used
        report.sources = dict(loaded_sources().items() - self._inherited_sources.items())
        report.debugged = self._debugged
        report.idle = self._usage.idle(is_worth_much=task.item is None or not report.was_brief)
        return report

    def _execute(self, arguments: dict[str, Value], task: TaskSpec, report: m.TaskReport) -> None:
        scope = self._scope
        live = scope.load(arguments, self._locate, self._held)
        self._generators.share_arguments(live)
        if self._batch.expands:
            shared = self._generators.shared_objects()
            tracer = GraphTracer(
                self._program, self._setup.folder, scope.handed_on, shared, scope.anchors
            )
            states, callee = self._program.states, self._batch.callee
            with states.recording_dynamic(callee, self._function, live.values()):
                graph = report.outcome.graph = tracer.trace(lambda: self._call(live), live)
                graph.left = states.changes_by_now()
            return
        # Muting stops the process twice. Only its first look at the values may load anything.
        with nullcontext() if self._has_called else self._watch.muted():
            self._effects.begin(
                live, self._batch.call.node.watched, task.index if task.item else None
            )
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
        report.effects = self._effects.end(result)
        self._generators.after_call()
        self._packer.anchors = scope.anchors()
        self._packer.contains_root, self._packer.generators = False, []
        report.value = self._packer.pack(result)
        if self._packer.contains_root:  # Few values have such paths, so it isn't tried at first.
            self._packer.anchors, self._packer.contains_root = scope.anchors(with_root=True), False
            report.value = self._packer.pack(result)
        report.contains_root = self._packer.contains_root or _leads_beside(
            report.value, self._batch.root
        )
        self._referred = list(_references_in(report.value, self._batch.root))

    def _held(self, part: Value) -> object:
        if part.held_index >= len(self._program.held):
            raise StepwellError(
                f"a {part.summary} can't be sent to the step's process: {part.unhashable}",
                "Make it inside the step, and pass only its settings.",
            )
        return self._program.held[part.held_index]

    def _external(self, part: object) -> Value | None:
        return self._scope.handed_on(part) if isinstance(part, Data) else None

    def _locate(self, digest: str) -> Path:
        path = Path(self._batch.objects, object_path(digest))
        if not os.access(path, os.F_OK):
            raise DamagedError(f"the stored object {path} has just been removed")
        return path

    def _mentioned(self, arguments: dict[str, Value]) -> list[str]:
        """Return the texts that the fallback observer takes for paths that native code may read."""
        if self._setup.observer == "kernel":
            return []
        found = list(self._batch.mentioned)
        for part in (part for value in arguments.values() for part in value.walk()):
            if part.codec == JSON:
                found += _texts_in(unpack(part, self._locate, repr))
            else:
                found += part.texts
        return found

    def _leave_if_forked(self) -> None:
        """End a step's fork that has returned from the step, so that the task reports once."""
        if os.getpid() != self._pid:
            streams.flush_all()
            os._exit(0)

    def _enter_debugger(self) -> None:
        self._debugged = True
        self._send(DebuggerStarted())

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):
            m.write_all(self._setup.reports, m.frame(message))


def _texts_in(plain: Any) -> Iterator[str]:
    if isinstance(plain, str):
        yield plain
    elif isinstance(plain, list | dict):
        for member in plain.values() if isinstance(plain, dict) else plain:
            yield from _texts_in(member)


def become_fresh_interpreter(program: Program, setup: ProcessSetup) -> NoReturn:
    """Replace this fork with a new interpreter, which goes on in `resume`."""
    from stepwell.fingerprint.values.names import main_name

    start = setup.folder / "start"
    bare = Program(program.root, program.entry, program.import_reads)
    with open(start, "wb") as file:
        pickle.dump([os.path.abspath(entry) for entry in sys.path], file)
        pickle.dump((bare, setup, sys.argv, main_name()), file)
    for descriptor in setup.descriptors:
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, [sys.executable, "-P", "-c", _BOOT, str(start)])


def resume(start: BinaryIO) -> NoReturn:
    """Import the project in a fresh interpreter, and then run the batch."""
    stop_debugging()
    with start:
        program, setup, sys.argv, script = pickle.load(start)
    # A worker pool's children would run whatever `__main__` is named after.
    name_script("__main__" if program.entry else script)
    batch = pickle.loads((setup.folder / m.SPEC_FILE).read_bytes())
    os.environ.update(batch.setting.variables)
    pin_sources(Project(program.root))
    imports.log.stop()
    # The driver has already shown what the import prints.
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
    with _failing_batch(setup.reports, batch), second_import(program.root):
        if program.entry:
            os.chdir(program.root)
            load_entry(program.entry[0], Path(program.entry[1]))
        program.take_over(batch.callee)
        program.function(batch.callee)
    streams.flush_all()
    streams.redirect_output(setup.output)
    run_batch(program, setup)


@contextmanager
def _failing_batch(reports: int, batch: m.BatchSpec) -> Iterator[None]:
    """Fail the batch's first task and end the process, if the block can't restore the state."""
    try:
        yield
    except StepwellError as error:
        task, failure = batch.tasks[0], failures.from_error(error)
        outcome = TaskOutcome(task.index, "failed", task.attempt, failure=failure)
        m.write_all(reports, m.frame(m.TaskReport(outcome)))
        os._exit(0)


class ContaminationCheck:
    """Tells whether a task has left anything in its process that the next one could see.

    Make it before the first task, from the fingerprint of the function that the tasks call.
    """

    def __init__(self, function: object, code: CodeFingerprint) -> None:
        self._state = code.mutation_probe()
        self.interpreter = InterpreterState()
        self._imports = imported_count()
        modules = project_modules()
        self._namespaces = [getattr(function, "__globals__", {}), *map(vars, modules.values())]
        self._names = self._count_names()

    def is_contaminated_by(
        self, report: m.TaskReport, item: Value | None, used_scope: bool
    ) -> bool:
        """`used_scope` says that it logged a metric, or asked for a folder or a URL of its own."""
        # A cache that is filled hides from the next task whatever went into it, and an item's
        # file is declared for that item alone.
        has_read = bool(report.observation and report.observation.has_read)
        return (
            (self._state.caches_grew() and (has_read or used_scope or _has_data(item)))
            or report.outcome.status == "failed"
            or not (report.observation and report.observation.shareable)
            or any(
                kind not in (DataLocation.name, RandomSeed.name, RandomDraw.name)
                for kind, _ in report.noted
            )
            or report.debugged
            or imported_count() != self._imports  # The fingerprint knows no new module's state,
            or self._state()
            or self.interpreter.has_changed()
            or self._count_names() != self._names  # nor a new global.
        )

    def _count_names(self) -> int:
        return sum([len(each) - ("__warningregistry__" in each) for each in self._namespaces])


def _leads_beside(value: Value, root: str) -> bool:
    """Tell whether a value has a path beside the project, as `abspath("../data")` gives."""
    above = os.path.dirname(root)
    return above.count("/") > 1 and any(spells_root(each.embedded, above) for each in value.walk())


def _references_in(value: Value, root: str) -> Iterator[tuple[str, str]]:
    """Yield the reads that keep a value from being reused without the tracker that it refers to."""
    for find in filter(None, (each.referred_to for each in loaded_adapters().values())):
        for place in find("".join(e.embedded.decode("latin-1") + e.shown for e in value.walk())):
            is_variable = place.startswith("$")
            subject = place[1:] if is_variable else os.path.abspath(place).removeprefix(root + "/")
            yield (Variable if is_variable else PathType).name, subject


def _has_data(item: Value | None) -> bool:
    return item is not None and any(True for _ in item.data())
