"""A task's second stage: trace the pipeline again, join the run, and see to one step."""

import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec

from stepwell.config.sections import section_types
from stepwell.config.settings import DEFAULT_TARGET, Settings
from stepwell.config.targets import Target, read_quantity
from stepwell.execute.failures import fit_to_store
from stepwell.integrations.exports.runtime.driving import PartRunner
from stepwell.integrations.exports.runtime.exchange import Ending, Exchange, file_name
from stepwell.integrations.exports.runtime.order import ExportedTaskSpec, RuntimeArgs
from stepwell.integrations.exports.runtime.parts import shape_of
from stepwell.integrations.exports.runtime.session import TaskSession
from stepwell.jobs.import_checks import checked_body
from stepwell.loading.locating import load, locate
from stepwell.loading.mistakes import users_mistakes
from stepwell.loading.request import Request
from stepwell.model.errors import StepwellError, StorageError, UsageError
from stepwell.model.records import Failure
from stepwell.reports import text
from stepwell.reports.progress import Progress
from stepwell.reports.runs import Run
from stepwell.runner.mirroring import mirror_finished
from stepwell.runner.recorder import StepRecorder
from stepwell.runner.running import new_record, prepared
from stepwell.runner.traced import TracedPipeline, trace
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

_EXITS = {"failed": 1, "blocked": 1, "cancelled": 130}


def work(order: ExportedTaskSpec, given: RuntimeArgs, root: Path) -> int:
    settings = _settings(order, root)
    params = order.frozen | given.params
    request = Request(params, order.labels | given.labels, order.experiment, checked=False)
    try:
        target = locate(str(root / order.file))._replace(pipeline=order.pipeline, root=root)
        loaded = load(target, settings, params, order.options, will_run=True, is_shipped=True)
        # A format loads its own files, and says itself what a task does without.
        checked = None if target.format else checked_body(root, loaded[1].import_reads)
        with trace(*loaded, settings, request, checked) as traced:
            _check_shape(order, traced)
            code = _take_part(order, given, traced)
    except StepwellError as error:
        is_told = False
        with suppress(StepwellError):
            is_told = _report(order, given, error)
        if not (is_told and order.on_failure == "defer"):
            raise
        print(f"error: {error}", file=sys.stderr)
        _write_output(given, 0)
        return 0
    return code


def _settings(order: ExportedTaskSpec, root: Path) -> Settings:
    """Not from stepwell.yaml, which may need variables that only the exporter had."""
    target = Target(cpus=order.resources.get("cpus"), max_parallel=order.max_parallel)
    kinds = section_types(order.sections) if order.sections else {}
    return Settings(
        root,
        order.store,
        order.layout,
        order.observe,
        order.profile,
        compute=dict.fromkeys([DEFAULT_TARGET, *order.targets], target),
        sections={
            name: msgspec.convert(plain, kinds[name], dec_hook=read_quantity)
            for name, plain in order.sections.items()
        },
    )


def _check_shape(order: ExportedTaskSpec, traced: TracedPipeline) -> None:
    if shape_of(traced) != order.shape:
        causes = "the parameters" if order.code else "the image's code or the parameters"
        raise UsageError(
            f"'{traced.name}' has other steps here than the graph that was exported",
            f"Its body decides by {causes}, or by files or variables. Export it again as it is "
            "to be run, or leave the decision to a pipeline with dynamic=True.",
        )


def _task_name(order: ExportedTaskSpec, given: RuntimeArgs) -> str:
    return file_name(order.step, order.role, given.batch)


def _identity(order: ExportedTaskSpec, given: RuntimeArgs, store: Store) -> str:
    facts = order.shape, order.code, order.file, order.pipeline, order.frozen | given.params
    return store.conceal(digest_of(facts))[:16]


def _take_part(order: ExportedTaskSpec, given: RuntimeArgs, traced: TracedPipeline) -> int:
    progress, new_session = Progress(), partial(TaskSession, order, given.run)
    with prepared(traced, progress, new_session, interactive=False, grace=order.grace) as made:
        session, backend = made
        record = new_record(session)
        record.platform, record.export = order.platform, _identity(order, given, session.store)
        if session.store.journals.has_succeeded(record):
            progress.notice(f"Run {record.id} has succeeded, so nothing runs.")
            _write_output(given, 0)
            return 0
        waiting = [
            StepRecorder(session, node).refresh() for node in traced.graph.nodes if node.is_step
        ]
        journal = session.store.journals.join(record, waiting, _task_name(order, given))
        run = journal.run
        with closing(journal), progress.showing(run):
            runner = PartRunner(session, journal, progress, backend)
            status = runner.run(given.batch)
            _write_output(given, runner.batches)
            has_ended = status != "running" and runner.books.end_run_if_last()
            journal.task.status = status if status in ("failed", "cancelled") else "succeeded"
        steps = list(runner.books.steps().values())
        if not has_ended:
            for line in text.closing_report(run, [s for s in steps if s.id in session.outcomes]):
                progress.notice(line)
        else:
            progress.conclude(run, steps)
            mirror_finished(traced.settings, session.store, run, progress)
            if not _tell_format(traced, Run(session.store, run, steps)):
                return _EXITS["failed"]
    outcomes = {"fail": status, "defer": "", "answer": session.run_status()}
    return _EXITS.get(outcomes[order.on_failure], 0)


def _tell_format(traced: TracedPipeline, run: Run) -> bool:
    try:
        with users_mistakes(traced.project, "ending the run"):
            if traced.program.format:
                traced.program.format.conclude(run)
    except StepwellError as error:
        print(f"error: {error}", file=sys.stderr)
        return False
    return True


def _write_output(given: RuntimeArgs, batches: int) -> None:
    """The numbers of a map's batches. Other tasks' outputs only tell that they have ended."""
    if not given.output:
        return
    try:
        Path(given.output).parent.mkdir(parents=True, exist_ok=True)
        Path(given.output).write_text(str(list(range(batches))))
    except OSError as error:
        raise StorageError(
            f"can't write the task's output {given.output}: {error.strerror}",
            "Let the image's user write there.",
        ) from error


def _report(order: ExportedTaskSpec, given: RuntimeArgs, error: StepwellError) -> bool:
    """A task that can't see to its step says why, if another has begun the run."""
    with closing(Store(order.store, Path("/"), create=False)) as store:
        run = store.journals.joined(given.run)
        if not run or run.export != _identity(order, given, store):
            return False
        with closing(store.journals.join(run, [], _task_name(order, given))) as journal:
            journal.task.status = "failed"
            for step in store.journals.steps(run):
                if step.id == order.step and step.status in ("waiting", "running"):
                    failure = Failure("input", error.message, hint=error.hint)
                    step.status, step.failure = "failed", fit_to_store(failure, b"")
                    journal.append(step)
            Exchange(store.volume, journal).put(order.step, Ending("failed"))
    return True
