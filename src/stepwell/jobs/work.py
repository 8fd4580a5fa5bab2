"""A job's second stage: the same decision and the same worker as on the driver's machine."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from stepwell.backends.local.backend import LocalBackend
from stepwell.backends.local.process import LEASH_VARIABLE
from stepwell.backends.protocol import INDEX_VARIABLE
from stepwell.execute.monitor import terminal
from stepwell.execute.monitor.batch import BatchMonitor, Services
from stepwell.execute.monitor.results import ResultRecorder, TaskOutcome
from stepwell.execute.monitor.specs import SpecWriter
from stepwell.execute.process.exit_handlers import second_import
from stepwell.fingerprint.code.reader import CodePrint
from stepwell.fingerprint.code.sources import pin_sources
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state import imports
from stepwell.jobs.bootstrap import WORK_FILE
from stepwell.jobs.import_checks import check_globals
from stepwell.jobs.mailbox import (
    LABELS_VARIABLE,
    Done,
    JobSpec,
    JobTask,
    Mailbox,
    News,
    ShippedCode,
)
from stepwell.jobs.outbox import Outbox
from stepwell.loading.importing import enter
from stepwell.loading.mistakes import users_mistakes
from stepwell.loading.program import Program, name_script
from stepwell.model import serial
from stepwell.model.attempts import Remains
from stepwell.observe.imports import record_import_reads
from stepwell.observe.supervise import ENDINGS
from stepwell.reuse.code import Code
from stepwell.reuse.decision import Decision
from stepwell.reuse.kit import Kit
from stepwell.reuse.tasks import Call, Task
from stepwell.reuse.visibility import TargetVisibility, whereabouts
from stepwell.store.store import Store

TERMINATED = 128 + signal.SIGTERM
# An engine signals a job's processes one by one, so a step may die before this one has heard.
_SIGNAL_SECONDS = 0.5


def work(store_url: str, run_id: str, name: str, number: int, folder: Path) -> int:
    os.environ.pop(INDEX_VARIABLE, None)
    leashed = os.environ.pop(LEASH_VARIABLE, None)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        spec, tasks = serial.loads((folder / WORK_FILE).read_bytes(), tuple[JobSpec, list[JobTask]])
        spec.labels |= json.loads(os.environ.pop(LABELS_VARIABLE, "{}"))
        project, program = _load(spec)
        backend = stack.enter_context(closing(LocalBackend(program, spec.grace)))
        # Steps have them from the fork. Here they would count as the user's, and so as reads.
        for variable in spec.granted:
            os.environ.pop(variable, None)
        store = stack.enter_context(closing(Store(store_url, project.root, create=True)))
        job = _Job(spec, store, project, program, backend)
        for ending in ENDINGS:
            signal.signal(ending, job.terminate)
        signal.signal(signal.SIGTSTP, terminal.suspend_steps)
        signal.signal(signal.SIGCONT, terminal.continue_steps)
        if leashed:
            threading.Thread(target=job.end_with_input, daemon=True).start()
        first = News(started=whereabouts(project.root))
        outbox = Outbox(store.volume, Mailbox(store.volume, run_id, name), number, first)
        try:
            job.run(tasks, outbox)
        finally:
            outbox.close(job.terminated)
        return TERMINATED if job.terminated else 0


def _load(spec: JobSpec) -> tuple[Project, Program]:
    root = Path(spec.root)
    imports.log.stop()
    os.chdir(root)
    sys.path[:0] = [os.path.normpath(root / entry) for entry in spec.path]
    entry = spec.entry and (spec.entry[0], str(root / spec.entry[1]))
    sys.argv = [entry[1] if entry else ""]
    if not entry:
        name_script(spec.script)
    project = Project(root)
    pin_sources(project)
    program = Program(root, entry)
    with (
        users_mistakes(project, "importing the project"),
        second_import(root),
        record_import_reads(root) as reads,
    ):
        if entry:
            enter(entry[0], Path(entry[1]))
        program.take_over(spec.node.callee)
        definition = program.definition(spec.node.callee)
    program.import_reads = reads
    program.register([definition])
    spec.node.callee = replace(program.callee(definition), carried=spec.node.callee.carried)
    return project, program


class _Job:
    def __init__(
        self, spec: JobSpec, store: Store, project: Project, program: Program, backend: LocalBackend
    ) -> None:
        self._spec, self._store, self._backend = spec, store, backend
        self._import_reads = program.import_reads
        self._kit = kit = Kit(store, project, program.import_reads, {}, program.states)
        specs = SpecWriter(
            store, program, kit.book, observe=spec.observe, forks=backend.forks, interactive=False
        )
        filer = ResultRecorder(store, kit.present, kit.keys, is_copy=spec.files is not None)
        self._services = Services(specs, filer)
        self._call = Call(
            node=spec.node,
            function=program.function(spec.node.callee),
            fixed=spec.fixed,
            facts=spec.facts,
            labels=spec.labels,
            metrics=lambda: spec.metrics,
            folder=spec.folder,
            forced=spec.forced,
            resumed=spec.resumed,
            resources=spec.resources,
            vantage=TargetVisibility(image=spec.image),
        )
        self._host: BatchMonitor | None = None
        self._open: dict[int, tuple[Task, Decision, list[str]]] = {}
        self._codes: dict[tuple[int, str], tuple[Code, list[str]]] = {}
        self.terminated = False

    def terminate(self, number: int = signal.SIGTERM, _: object = None) -> None:
        if number != signal.SIGTERM:
            terminal.note_interrupt()
        self.terminated = True
        if self._host:
            self._host.abort()

    def end_with_input(self) -> None:
        os.read(0, 1)
        self.terminate()

    def run(self, work: list[JobTask], outbox: Outbox) -> None:
        self._outbox = outbox
        prepared = [self._task(each) for each in work]
        tasks = [task for task, _ in prepared]
        for (task, notes), decision in zip(prepared, self._kit.judge.decide(tasks), strict=True):
            if result := decision.result:
                outcome = Done(task.index, "skipped" if result.value is None else "done")
                outbox.done(replace(outcome, reused=True, result=result))
            else:
                self._open[task.index] = task, decision, notes
        attempts = {each.index: each.attempt for each in work}
        size = 1 if self._spec.one_by_one else None
        while self._open:
            batch = [each[0] for each in islice(self._open.values(), size)]
            if self._spec.one_by_one:
                outbox.flush()
            self._host = BatchMonitor(self._services, batch, attempts, self)
            if self.terminated:
                return
            self._host.run(self._backend.start)

    def output(self, task: Task, text: bytes) -> None:
        self._outbox.output(task.index, text)

    def stopped(self, task: Task, remains: Remains) -> None:
        self._outbox.stopped(remains)

    def debugging(self) -> None:
        """A job has no terminal."""

    def filed(self, filed: Sequence[TaskOutcome]) -> None:
        for each in filed:
            report, result = each.report, each.result
            if report.failure and not report.failure.traceback:
                time.sleep(_SIGNAL_SECONDS)
            if self.terminated and not result:
                self._outbox.stopped(Remains(report.index, report.metrics, report.outputs))
                continue
            _, decision, notes = self._open.pop(report.index)
            done = Done.of(each, self._store)
            done.reasons, done.notes = decision.reasons, [*each.notes, *notes]
            self._outbox.done(done)

    def _task(self, work: JobTask) -> tuple[Task, list[str]]:
        task = self._kit.keys.task(self._call, work.index, work.item, work.repeat)
        task.stream = work.stream
        if (work.code, task.code.digest) not in self._codes:
            self._codes[work.code, task.code.digest] = self._code(
                self._spec.codes[work.code], task.code
            )
        task.code, notes = self._codes[work.code, task.code.digest]
        task.key = self._kit.keys.key(task)
        return task, notes

    def _code(self, shipped: ShippedCode, found: Code) -> tuple[Code, list[str]]:
        """The key describes what runs here, whatever the driver saw."""
        script = f"global:{self._spec.script}."
        comparable = self._kit.book.of_function(self._call.function).comparable
        other = {
            name: digest
            for name, digest in found.parts.items()
            if shipped.parts.get(name, digest) != digest
            if name.startswith("global:") or (name in comparable and not self._spec.entry)
            if self._spec.entry or not name.startswith(script)
        }
        check_globals(self._kit.present.root, self._import_reads, other)
        notes = [_OTHER_GLOBALS.format(name.partition(":")[2]) for name in other]
        if self._spec.entry is None:
            # A script's or a notebook's code came by value, without the source that names it.
            described = CodePrint(
                shipped.parts | other,
                shipped.sources,
                frozenset(shipped.modules),
                frozenset(shipped.covered),
                tuple(shipped.uncheckable),
                tuple(found.mentioned),
                frozenset(found.descriptors),
            )
            found = Code([described])
        return found, notes[:1] if self._spec.expects_same_code else []


_OTHER_GLOBALS = (
    "The global {} had another value on its target, which imports the project afresh. "
    "If all steps need the same, pass it to them as an argument."
)
