"""Turning what a task did into a stored result."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stepwell.authoring.actions import action_of
from stepwell.execute import failures
from stepwell.execute.messages import JOURNAL_FILE, TaskReport
from stepwell.execute.monitor.inputs import InputFetcher
from stepwell.execute.monitor.missing import fail_if_missed
from stepwell.execute.monitor.snapshots import Snapshots
from stepwell.execute.monitor.writers import Writers
from stepwell.execute.resources import is_granted
from stepwell.fingerprint.code.sources import loaded_sources, source_digest
from stepwell.model.errors import StepwellError, StorageError
from stepwell.model.graph import Graph
from stepwell.model.reads import Read, Uncheckable
from stepwell.model.records import Reason, Result
from stepwell.model.secrecy import secret_values
from stepwell.model.urls import is_url
from stepwell.model.values import ARGUMENT, Value
from stepwell.observe.footprint import Footprint
from stepwell.observe.observation import Observation
from stepwell.observe.states import is_log
from stepwell.reuse import wording
from stepwell.reuse.claims import Claims
from stepwell.reuse.contents import content_key
from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import accepts_uncheckable, never_reused
from stepwell.reuse.secret_paths import hide_secrets
from stepwell.reuse.tasks import PYTHON, RULES, Keys, Task
from stepwell.store import trees
from stepwell.store.remote_files import is_remote
from stepwell.store.store import Store

_MOST_NOTES = 3
_DRIFT_NOTE = (
    "Its result isn't kept for reuse: {} was different in its process, which imported the "
    "project afresh. Make that in a step, and pass it as an argument."
)
_DISPUTED_NOTE = (
    "Its result isn't kept for reuse: another step, job or run wrote {} at the same time. "
    "Write it to sw.context().output_dir, which is each one's own."
)


class TaskOutcome(Struct):
    task: Task
    report: TaskReport
    log: bytes
    result: Result | None = None
    notes: list[str] = []
    keys: list[str] = []  # under which the result is stored
    # From a job, which makes the decision again where it runs.
    reasons: list[Reason] | None = None
    reused: bool = False


class ResultRecorder:
    """Safe to share between threads."""

    def __init__(
        self, store: Store, present: CurrentState, keys: Keys, *, is_copy: bool = False
    ) -> None:
        """`is_copy` says that the project was shipped here, so that every change has to go back."""
        self._is_copy = is_copy
        self.store = store
        self._present = self.present = present
        self._keys = keys
        self._secrets = secret_values()
        self._writers = Writers()
        self.claims = Claims(store.local, JOURNAL_FILE)

    def file(
        self, done: Sequence[tuple[Task, TaskReport, bytes]], folder: Path, supply: InputFetcher
    ) -> list[TaskOutcome]:
        filed = [TaskOutcome(*each) for each in done]
        candidates: list[tuple[TaskOutcome, list[Result], Footprint]] = []
        unchanged: dict[int, bool] = {}

        def file_one(each: TaskOutcome) -> None:
            try:
                fail_if_missed(each.report, self._present)
                if each.report.graph:
                    self._adopt_graph(each.report.graph, supply.data_of(each.task.index), folder)
                elif each.report.outcome != "failed" and each.task.call.node.is_step:
                    observation = each.report.observation or Observation()
                    footprint = self._present.surroundings.settle(observation)
                    if self._is_copy:
                        self._add_unseen(footprint, each.report.began)
                    results = self._make_result(each, footprint, folder, supply, unchanged)
                    candidates.append((each, results, footprint))
            except (StepwellError, OSError) as error:
                _fail(each, error)

        self.store.objects.each(file_one, filed)
        try:
            self.store.results.put(self._undisputed(candidates, folder))
            for each in filed:
                self._withdraw_clashes(each)
        except StorageError as error:
            for each in filed:
                _fail(each, error)
        return filed

    def _add_unseen(self, footprint: Footprint, began: float) -> None:
        """The fallback can't see what a program writes, which would stay in the job's copy."""
        if any(each.kind == "process" for each in footprint.uncheckable):
            seen = {*footprint.written, *footprint.made, *footprint.appended, *footprint.consumed}
            found = self._present.surroundings.changed_since(began)
            footprint.written += (name for name in found if not (name in seen or is_log(name)))

    def _undisputed(
        self, candidates: Sequence[tuple[TaskOutcome, list[Result], Footprint]], folder: Path
    ) -> list[Result]:
        """The results whose files no other task can have written."""
        disputes = self.claims.disputed(folder, self._present.root, [c[2] for c in candidates])
        reusable = []
        for (filed, results, _), disputed in zip(candidates, disputes, strict=True):
            if filed.result and not disputed:
                self._present.surroundings.note_left(filed.result.written)
                filed.keys = [result.key for result in results]
                reusable += results
            elif disputed and not never_reused(filed.task.call.node.options):
                filed.notes.append(_DISPUTED_NOTE.format(disputed[0]))
        return reusable

    def _withdraw_clashes(self, filed: TaskOutcome) -> None:
        if filed.result and filed.result.written:
            clashes = self._writers.clashes(filed.result, filed.keys, filed.report.began)
            self.store.results.withdraw({key for keys in clashes.values() for key in keys})
            filed.notes += map(_DISPUTED_NOTE.format, list(clashes)[:1] if filed.keys else ())

    def _adopt_graph(self, graph: Graph, data: dict[str, Value], folder: Path) -> None:
        def adopted(value: Value) -> Value:
            self.store.values.adopt(value, folder)
            return trees.rebuilt(
                value,
                lambda part: data[part.location] if part.codec == ARGUMENT else None,
                str(self._present.root),
            )

        for node in graph.nodes:
            node.arguments = {name: adopted(value) for name, value in node.arguments.items()}
        graph.result = adopted(graph.result)

    def _make_result(
        self,
        filed: TaskOutcome,
        footprint: Footprint,
        folder: Path,
        supply: InputFetcher,
        unchanged: dict[int, bool],
    ) -> list[Result]:
        """Set the task's result, and give it once for each key under which it can be reused."""
        task, report, store = filed.task, filed.report, self.store
        snapshots = Snapshots(store, self._present, task, _with_earlier(footprint, report), folder)
        store.objects.put(task.code.description)
        opened = [part for data in supply.opened.get(task.index, ()) for part in data.walk()]
        outputs = snapshots.outputs(Path(report.output_dir)) if report.output_dir else []
        result = filed.result = Result(
            key=task.key,
            rules=RULES,
            python=PYTHON,
            code=task.code.description_digest,
            inputs=self._keys.inputs(task.keyed()),
            run_id=task.call.facts["run_id"],
            step_id=task.call.node.id,
            finished=time.time(),
            seconds=report.seconds,
            value=report.value and supply.with_data(report.value, task, snapshots.value),
            effects=supply.with_edits(report.effects, task),
            skip_reason=report.skip_reason,
            image=task.call.vantage.image,
            fetched=[store.remote_files.fetched(p) or "" for p in opened if is_remote(p)],
            metrics=report.metrics,
            log=store.values.of_bytes(filed.log) if filed.log else None,
            outputs=outputs,
            written=snapshots.written() + (snapshots.consumed() if self._is_copy else []),
        )
        reads, uncheckable, changed = self.reads_of(task, report, footprint, unchanged)
        reads.update(snapshots.reads, supply.reads.get(task.index, ()))
        if report.contains_root or snapshots.contains_root:
            reads.add(self._present.read("root", "", task))
        result.reads = sorted(reads)
        result.uncheckable = sorted(uncheckable)
        unhashable = {n: v.unhashable for n, v in task.keyed().items() if v.unhashable}
        filed.notes = _notes(task, result, changed, unhashable)
        filed.notes += map(_DRIFT_NOTE.format, report.drifted[:1])
        if changed or report.drifted or unhashable or report.debugged:
            return []
        other_key = content_key(task, self._keys, store.remote_files.fetched)
        return [result, replace(result, key=other_key)] if other_key else [result]

    def reads_of(
        self, task: Task, report: TaskReport, footprint: Footprint, unchanged: dict[int, bool]
    ) -> tuple[set[Read], set[Uncheckable], list[str]]:
        """What the task read, what of that can't be checked, and what changed while it ran."""
        observation = report.observation or Observation()
        reads = {*self._reads(task, report, footprint), *self._code_reads(task, observation)}
        uncheckable = self._uncheckable(task, report, footprint, observation)
        changed = [*footprint.changed, *self._changed_inputs(task, report, unchanged)]
        hide_secrets(reads, uncheckable, self._present.surroundings, self._secrets)
        if report.earlier:  # its checkpoint came of these
            reads.update(report.earlier.reads)
            uncheckable.update(report.earlier.uncheckable)
            changed += report.earlier.consumed
        return reads, uncheckable, changed

    def _reads(self, task: Task, report: TaskReport, footprint: Footprint) -> Iterator[Read]:
        call = task.call
        for read in footprint.reads:
            if read.kind == "env" and self._present.identifies(read.subject, task):
                yield self._present.read("context", read.subject, task)
            elif read.kind != "env" or not (
                is_granted(read.subject, call.resources)
                and read.subject not in call.node.options.env
            ):
                yield read
        for kind, subject in report.noted:
            if kind != "runs":
                yield self._present.read(kind, subject, task)

    def _code_reads(self, task: Task, observation: Observation) -> Iterator[Read]:
        modules = {*task.code.modules, *observation.libraries}
        modules.update(module for value in task.keyed().values() for module in value.modules)
        for name in observation.imported:
            if name not in task.code.covered:
                modules |= self._present.book.of_module(name).modules
                yield self._present.read("module", name, task)
        yield from self._present.libraries.reads(modules)

    def _uncheckable(
        self, task: Task, report: TaskReport, footprint: Footprint, observation: Observation
    ) -> set[Uncheckable]:
        named = (self._present.book.of_module(name) for name in observation.imported)
        return {
            *footprint.uncheckable,
            *task.code.uncheckable,
            *(Uncheckable(*note) for note in report.noted if note[0] == "runs"),
            *(unsure for code in named for unsure in code.uncheckable),
        }

    def _changed_inputs(
        self, task: Task, report: TaskReport, unchanged: dict[int, bool]
    ) -> Iterator[str]:
        """What the key describes, but the task may not have seen."""
        for value in task.keyed().values():
            for data in value.data():
                if data.location and not is_url(data.location):
                    if id(data) not in unchanged:
                        unchanged[id(data)] = self.store.local_files.is_unchanged(data)
                    if not unchanged[id(data)]:
                        yield data.name
        for path, digest in report.sources.items():
            if _pinned_digest(path) != digest:
                yield os.path.basename(path)
        if report.observation and report.observation.spawned_python:
            # A worker pool's processes import the project from disk, whatever is pinned here.
            edited = (p for p, digest in loaded_sources().items() if self._differs(p, digest))
            yield from map(os.path.basename, edited)

    def _differs(self, path: str, digest: str) -> bool:
        try:
            return self.store.digests.digest(path) != digest
        except OSError:
            return True


def _with_earlier(footprint: Footprint, report: TaskReport) -> Footprint:
    """Add the files that the attempts before its checkpoint wrote, unless it has used them."""
    if not report.earlier:
        return footprint
    used = {*footprint.appended, *footprint.removed, *(read.subject for read in footprint.reads)}
    return replace(
        footprint, written=sorted({*report.earlier.written} - used | {*footprint.written})
    )


def _pinned_digest(path: str) -> str:
    try:
        return source_digest(path)
    except OSError:
        return ""


def _fail(filed: TaskOutcome, error: Exception) -> None:
    filed.result = None
    if filed.report.outcome != "failed":
        filed.report.outcome, filed.report.failure = "failed", failures.from_error(error)


def _notes(task: Task, result: Result, changed: list[str], unhashable: dict[str, str]) -> list[str]:
    """Why the result won't be reused, unless the user asked for that."""
    options = task.call.node.options
    if never_reused(options):
        return []
    notes = [wording.unhashable_note(*each) for each in unhashable.items()]
    notes += map(wording.changed_note, dict.fromkeys(changed))
    if not accepts_uncheckable(options):
        remedy = action_of(task.call.function).remedy
        notes += (wording.uncheckable_note(each, remedy) for each in result.uncheckable)
    return notes[:_MOST_NOTES]
