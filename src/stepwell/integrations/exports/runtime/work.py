"""A task's second stage traces the pipeline again, joins the run, and sees to one node."""

import sys
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from stepwell.backends.local.target import LocalTarget
from stepwell.config.settings import DEFAULT_TARGET, Settings, section_types
from stepwell.config.targets import Target, read_quantity
from stepwell.execute.failures import fit_to_store
from stepwell.integrations.exports.runtime.node import NodeRunner
from stepwell.integrations.exports.runtime.shared_run import file_name, task_mailbox
from stepwell.integrations.exports.runtime.spec import ExportedTaskSpec, RuntimeArgs, shape_of
from stepwell.jobs.shipment import checked_body
from stepwell.jobs.targets import ComputeTarget, image_identity
from stepwell.loading.loader import load, locate
from stepwell.loading.request import RunRequest
from stepwell.model.errors import StepwellError, StorageError, UsageError
from stepwell.model.graph import Node
from stepwell.model.records import Failure
from stepwell.reports import text
from stepwell.reports.progress import Progress
from stepwell.reports.runs import Run
from stepwell.reuse.tasks import Call
from stepwell.reuse.visibility import TargetVisibility
from stepwell.runner.mirrors import mirror_finished
from stepwell.runner.recorder import waiting_record
from stepwell.runner.run import new_run_record, opened
from stepwell.runner.state import NodeSummary, Placement
from stepwell.runner.traced import TracedPipeline, trace
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

_EXITS = {"failed": 1, "blocked": 1, "cancelled": 130}


class _PlatformPlacement(Placement):
    """The platform has placed this task, so its steps run here, in the image that it was given."""

    def __init__(self, traced: TracedPipeline, spec: ExportedTaskSpec) -> None:
        super().__init__(traced)
        self._spec = spec
        self._exported = {node.id: node for node in traced.graph.nodes}

    def target_name(self, node: Node) -> str:
        """Name a node's target. A dynamic pipeline's steps run where it does."""
        return super().target_name(self._exported.get(node.id) or self._exported[self._spec.step])

    def place(self, call: Call, target: ComputeTarget, store: Store) -> None:
        spec = self._spec
        here = LocalTarget(python=spec.python, env=spec.env)
        image = image_identity(spec.image, here, call.function)
        # A tag vouches for nothing, and here the libraries and programs can be looked at.
        call.visibility = TargetVisibility(image=image, trusts_image=False)
        call.resources = spec.resources


def work(spec: ExportedTaskSpec, args: RuntimeArgs, root: Path) -> int:
    """Do the task's work, and give its exit status."""
    settings = _settings(spec, root)
    params = spec.frozen | args.params
    request = RunRequest(params, spec.labels | args.labels, spec.experiment, checked=False)
    try:
        target = locate(str(root / spec.file))._replace(pipeline=spec.pipeline, root=root)
        loaded = load(target, settings, params, spec.options, will_run=True, is_shipped=True)
        # A format loads its own files, and says itself what a task does without.
        checked = None if target.format else checked_body(root, loaded[1].import_reads)
        with trace(*loaded, settings, request, checked) as traced:
            _check_shape(spec, traced)
            return _take_part(spec, args, traced)
    except StepwellError as error:
        is_told = False
        with suppress(StepwellError):
            is_told = _report(spec, args, error)
        if not (is_told and spec.on_failure == "defer"):
            raise
        _show_error(error)
        _write_output(args, 0)
        return 0


def _settings(spec: ExportedTaskSpec, root: Path) -> Settings:
    """Make settings without stepwell.yaml, which may need variables that only the exporter had."""
    target = Target(cpus=spec.resources.get("cpus"), max_parallel=spec.max_parallel)
    kinds = section_types(spec.sections) if spec.sections else {}
    return Settings(
        root,
        spec.store,
        spec.layout,
        spec.observe,
        tuple(spec.untracked),
        spec.profile,
        compute=dict.fromkeys([DEFAULT_TARGET, *spec.targets], target),
        sections={
            name: msgspec.convert(plain, kinds[name], dec_hook=read_quantity)
            for name, plain in spec.sections.items()
        },
    )


def _check_shape(spec: ExportedTaskSpec, traced: TracedPipeline) -> None:
    if shape_of(traced) != spec.shape:
        causes = "the parameters" if spec.code else "the image's code or the parameters"
        raise UsageError(
            f"'{traced.name}' has other steps here than the graph that was exported",
            f"Its body decides by {causes}, or by files or variables. Export it again as it is "
            "to be run, or leave the decision to a pipeline with dynamic=True.",
        )


def _task_name(spec: ExportedTaskSpec, args: RuntimeArgs) -> str:
    return digest_of(spec.step, spec.role, args.batch)[:16]


def _identity(spec: ExportedTaskSpec, args: RuntimeArgs, store: Store) -> str:
    facts = spec.shape, spec.code, spec.file, spec.pipeline, spec.frozen | args.params
    return store.conceal(digest_of(facts))[:16]


def _take_part(spec: ExportedTaskSpec, args: RuntimeArgs, traced: TracedPipeline) -> int:
    progress, placement = Progress(), _PlatformPlacement(traced, spec)
    with opened(
        traced, progress, interactive=False, grace=spec.grace, run_id=args.run, placement=placement
    ) as (walk, new_executor):
        setup, store = walk.setup, walk.setup.store
        record = new_run_record(setup)
        record.platform, record.export = spec.platform, _identity(spec, args, store)
        if store.journals.has_succeeded(record):
            progress.notice(f"Run {record.id} has succeeded, so nothing runs.")
            _write_output(args, 0)
            return 0
        waiting = [waiting_record(setup, walk.graph, n) for n in traced.graph.nodes if n.is_step]
        journal = store.journals.join(record, waiting, _task_name(spec, args))
        run = journal.run
        with closing(journal), progress.showing(run):
            runner = NodeRunner(spec, walk, journal, progress, new_executor)
            status = runner.run(args.batch)
            _write_output(args, runner.batches)
            has_ended = status != "running" and runner.shared.end_if_last()
            journal.task.status = status if status in ("failed", "cancelled") else "succeeded"
        steps = list(runner.shared.steps().values())
        if not has_ended:
            for line in text.closing_report(run, [s for s in steps if s.id in walk.graph.results]):
                progress.notice(line)
        else:
            progress.conclude(run, steps)
            mirror_finished(traced.settings, store, run, progress)
            if not traced.conclude(Run(store, run, steps), _show_error):
                return _EXITS["failed"]
    answers = {"fail": status, "defer": "", "answer": runner.shared.status()}
    return _EXITS.get(answers[spec.on_failure], 0)


def _show_error(error: StepwellError) -> None:
    print(f"error: {error}", file=sys.stderr)


def _write_output(args: RuntimeArgs, batches: int) -> None:
    """Write the numbers of a map's batches. Another task's output only tells that it has ended."""
    if not args.output:
        return
    try:
        Path(args.output).parent.mkdir(parents=True, exist_ok=True)
        Path(args.output).write_text(str(list(range(batches))))
    except OSError as error:
        raise StorageError(
            f"can't write the task's output {args.output}: {error.strerror}",
            "Let the image's user write there.",
        ) from error


def _report(spec: ExportedTaskSpec, args: RuntimeArgs, error: StepwellError) -> bool:
    """Record why the task can't see to its step, and tell whether there was a run to tell."""
    with closing(Store(spec.store, Path("/"), create=False)) as store:
        run = store.journals.joined(args.run)
        if not run or run.export != _identity(spec, args, store):
            return False
        with closing(store.journals.join(run, [], _task_name(spec, args))) as journal:
            journal.task.status = "failed"
            for step in store.journals.steps(run):
                if step.id == spec.step and step.status in ("waiting", "running"):
                    failure = Failure("input", error.message, hint=error.hint)
                    step.status, step.failure = "failed", fit_to_store(failure, b"")
                    journal.append(step)
            task_mailbox(store, journal).put(file_name("ending", spec.step), NodeSummary("failed"))
    return True
