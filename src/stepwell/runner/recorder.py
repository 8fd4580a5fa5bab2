"""One step's entry in a run: its journal record, its log and its folder."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stepwell.execute.failures import fit_to_store
from stepwell.model.attempts import Remains
from stepwell.model.errors import DamagedError
from stepwell.model.graph import Node
from stepwell.model.records import (
    FailedItem,
    Failure,
    Reason,
    Result,
    StepRecord,
    StepStatus,
    StoredFile,
)
from stepwell.reuse.tasks import Task
from stepwell.runner.descriptions import describe_item, describe_step
from stepwell.runner.outcomes import Outcomes
from stepwell.runner.session import Session
from stepwell.store.folders import EARLIER_LOG, LOG, POINTS
from stepwell.store.series import store_points

if TYPE_CHECKING:
    from stepwell.execute.monitor.results import TaskOutcome

_MOST_FAILED_ITEMS = 100
_MOST_LIVE_ITEMS = 200
_MOST_NOTES = 5
# A task, its result if it has one, its log, and its status.
Item = tuple[Task, Result | None, bytes, str]


class StepRecorder:
    def __init__(self, session: Session, node: Node) -> None:
        self._session = session
        self._store = session.store
        self.node = node
        folder = session.folder(node)
        self.record = StepRecord(node.id, node.name, "waiting", session.target(node), folder)
        self.log = self._store.folders.live_log(folder)
        self._allowance = self._store.folders.allowance()
        self._outcomes: Outcomes | None = None
        self._result: Result | None = None
        self._origins: set[str] = set()
        self.earlier: StepRecord | None = None  # before the run met damage and started over
        self.met_damage = False
        self._used: set[str] = set()
        self._left: dict[int, list[StoredFile]] = {}  # by task, the outputs of failed attempts
        self._earlier_items: set[int] = set()  # those that had a folder when the run was resumed
        self._heard_reasons = False
        self._key = ""  # of a stored result, for later runs to compare theirs with

    def begin(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self.record.started = time.time()
        if self._session.resumed and self.node.is_step:
            self._set_log_aside()
            if outcomes.is_map:
                self._earlier_items = set(self._store.folders.items(self.counted()))

    def _set_log_aside(self) -> None:
        """The log is written anew, from the stored result or by the step."""
        volume, folder = self._store.volume, self.record.folder
        if earlier := self._store.folders.read_log(folder):
            kept = f"{folder}/{EARLIER_LOG}"
            if self.earlier is None:
                volume.put(kept, (volume.get(kept) or b"") + earlier)
            volume.delete(f"{folder}/{LOG}")

    def label(self, task: Task) -> str:
        return self.node.id if task.item is None else f"{self.node.id}[{task.index}]"

    def write_output(self, task: Task, text: bytes) -> None:
        """A map's own log has the lines of all its items, each marked with its item."""
        if task.item is not None:
            mark = f"[{task.index}] ".encode()
            text = b"".join(mark + line + b"\n" for line in text.splitlines())
        self._append_log(text)

    def _append_log(self, text: bytes) -> None:
        self._store.folders.before_writing()
        self.log.append(text)

    def write_failure(self, task: Task, failure: Failure, sequel: str = "") -> None:
        cause = failure.traceback or f"{failure.message}\n"
        self.write_output(task, f"{cause}{sequel}".encode())

    def add_reused(self, hits: Sequence[tuple[Task, Result]]) -> None:
        items: list[Item] = []
        for task, result in hits:
            self._add(task, result, reused=True)
            self._origins.add(result.run_id)
            self._used.add(f"{result.key} {result.run_id}\n")
            self.record.saved_seconds += result.seconds
            log = self._store.values.read_bytes(result.log) if result.log else b""
            if log:
                self.write_output(task, log)
            items.append((task, result, log, "reused"))
        self._write_items(items)

    def add_filed(self, filed: Sequence["TaskOutcome"], attempts: dict[int, int]) -> None:
        assert self._outcomes
        for each in filed:
            if each.reasons is not None:
                self._take_reasons(each.reasons)
        self.add_reused([(each.task, each.result) for each in filed if each.reused and each.result])
        filed = [each for each in filed if not each.reused]
        for each in filed:
            task, report = each.task, each.report
            self.record.task_seconds += report.seconds
            self.record.watched_seconds += report.watched_seconds
            self.record.attempts = max(self.record.attempts, attempts[task.index])
            if each.result:
                self._add(task, each.result, reused=False)
                self._used.update(f"{key} {each.result.run_id}\n" for key in each.keys)
            elif report.failure:
                self._outcomes.failures[task.index] = fit_to_store(report.failure, each.log)
                self._keep(task, Remains(task.index, report.metrics, report.outputs))
            self.record.notes = list(dict.fromkeys([*self.record.notes, *each.notes]))[:_MOST_NOTES]
        self._write_items(
            [(f.task, f.result, f.log, "ran" if f.result else "failed") for f in filed]
        )

    def add_remains(self, task: Task, remains: Remains) -> None:
        """Keep what a task has left that was told to end. The step may have ended already."""
        self._keep(task, remains)
        store_points(self.record, self._store.values)
        self._write_items([(task, None, b"", "cancelled")])

    def _keep(self, task: Task, remains: Remains) -> None:
        """An attempt that got less far takes nothing away from an earlier one."""
        assert self._outcomes
        if remains.metrics:
            self._outcomes.set_metrics(task, remains.metrics)
        if remains.outputs:
            files = [*self._left.get(task.index, ()), *remains.outputs]
            self._left[task.index] = list({file.path: file for file in files}.values())
            if task.item is None:
                self.record.files = self._left[task.index]

    def _take_reasons(self, reasons: list[Reason]) -> None:
        """A job can check all reads, so its reasons replace the driver's."""
        assert self._outcomes
        if not self._heard_reasons:
            self._outcomes.reasons.clear()
            self._heard_reasons = True
        self._outcomes.add_reasons(reasons)

    def take_failure(self, index: int) -> Failure:
        """Of an attempt that will be made again."""
        assert self._outcomes
        return self._outcomes.failures.pop(index)

    def break_off(self, failure: Failure) -> None:
        self.record.failure = fit_to_store(failure, b"")

    def refresh(self) -> StepRecord:
        self.record.needs = self._session.wiring.needed_steps(self.node)
        by_item = self._outcomes.metrics if self._outcomes and self._outcomes.is_map else {}
        # These outlast the driver's death. A journal has many such lines, so they stay short.
        if self.record.status == "running" and 0 < len(by_item) <= _MOST_LIVE_ITEMS:
            self.record.metrics = {
                item: list({point[0]: point for point in points}.values())
                for item, points in by_item.items()
            }
        return self.counted()

    def counted(self) -> StepRecord:
        if self._outcomes:
            self.record.reasons = list(self._outcomes.reasons)
            if self._outcomes.is_map:
                self.record.items = self._outcomes.counts()
                self.record.total = len(self._outcomes.tasks)
        return self.record

    def finish(self, status: StepStatus) -> None:
        record, outcomes = self.refresh(), self._outcomes
        record.status = status
        if outcomes:
            record.seconds = time.time() - record.started
            record.metrics = outcomes.metrics
            store_points(record, self._store.values)
            if self._used:
                record.results = self._store.values.of_bytes("".join(sorted(self._used)).encode())
            self._note_failures(outcomes)
            if status in ("ran", "reused") and (value := outcomes.view()):
                record.value = self._store.values.embeddable(value)
            if not outcomes.tasks:
                record.reasons = [Reason("empty", record.id)]
            if not outcomes.reasons and len(self._origins) == 1:
                record.origin = min(self._origins)
        failures = [record.failure, *(outcomes.failures.values() if outcomes else ())]
        self.met_damage = any(failure and failure.kind == "damaged" for failure in failures)
        if status == "reused" and self.earlier and self.earlier.status == "ran":
            self.record = self.earlier

    def write_folder(self) -> None:
        record, outcomes = self.record, self._outcomes
        task = outcomes.tasks[0] if outcomes and outcomes.tasks else None
        described = describe_step(self._session, record, task, self._result)
        self._store.folders.before_writing()
        self._store.folders.finish_log(record.folder, self.log)
        if self._session.resumed and (self._result or record.files):
            self._store.folders.set_aside(record.folder, record.files)
        series, reused = record.series, bool(self._origins)
        points = StoredFile(POINTS, series.object, series.size) if series else None
        try:
            self._store.folders.write(
                record.folder, described, record.files, reused=reused, points=points
            )
        except DamagedError:
            self.met_damage = True
        if self._key:
            self._store.results.note_key(self.node.id, self._key)

    def _add(self, task: Task, result: Result, reused: bool) -> None:
        assert self._outcomes
        self._outcomes.add(task, result, reused)
        self._key = min(self._key or result.key, result.key)
        if task.item is None:
            self._result = result
            self.record.files, self.record.skip_reason = result.outputs, result.skip_reason

    def _note_failures(self, outcomes: Outcomes) -> None:
        record = self.record
        failed = sorted(outcomes.failures.items())
        for index, failure in failed if self.node.is_step else ():
            self.write_failure(outcomes.tasks[index], failure)
        if not outcomes.is_map:
            record.failure = failed[0][1] if failed else record.failure
            return
        for index, failure in failed[:_MOST_FAILED_ITEMS]:
            item = outcomes.tasks[index].item
            summary = self._session.keys.summary(item) if item else ""
            record.failed_items.append(FailedItem(index, summary, failure))
        if record.status == "failed" and failed and not record.failure:
            allowed = self.node.options.failures_allowed(len(outcomes.tasks))
            record.failure = Failure(
                failed[0][1].kind,
                f"{len(failed):,} of {len(outcomes.tasks):,} items failed; the first, "
                f"{record.failed_items[0].item}: {failed[0][1].message}",
                hint="" if allowed else "To go on without them, set allow_failures on the map.",
            )

    def _write_items(self, items: Sequence[Item]) -> None:
        def outputs(item: Item) -> list[StoredFile]:
            return item[1].outputs if item[1] else self._left.get(item[0].index, [])

        def write(item: Item) -> None:
            task, result, log, status = item
            described = describe_item(self._session, self.record, task, result, status)
            files = outputs(item)
            if task.index in self._earlier_items and (result or files):
                self._store.folders.set_aside(task.folder, files)
            self._store.folders.write(
                task.folder,
                described,
                files,
                log,
                allowance=self._allowance,
                reused=status == "reused",
            )

        def needs_folder(item: Item) -> bool:
            """One from before a resume would go on saying that the item failed."""
            return bool(item[2] or outputs(item)) or item[0].index in self._earlier_items

        wanted = [item for item in items if item[0].item is not None and needs_folder(item)]
        self._store.objects.each(write, wanted)
