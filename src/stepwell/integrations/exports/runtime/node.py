"""A task sees one node through, with the walk and the driver that an ordinary run has.

A map may take several tasks: one looks its items up and splits the rest into batches, each batch
runs in a task of its own, and one gathers their outcomes and writes the step's folder.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwell.backends.local.target import usable_cores, usable_gpus
from stepwell.execute.executor import Executor, Post
from stepwell.integrations.exports.runtime.shared_run import SharedRun, file_name
from stepwell.integrations.exports.runtime.spec import ExportedTaskSpec
from stepwell.model.debug import debug
from stepwell.model.errors import StepwellError, StorageError, UsageError
from stepwell.model.graph import Node
from stepwell.model.records import Failure, Reason, RunStatus, StepStatus
from stepwell.model.tasks import TaskOutcome
from stepwell.reports.progress import Progress
from stepwell.reuse.tasks import Task
from stepwell.runner.driver import Driver
from stepwell.runner.recorder import NodeRecorder, RunRecorder, failure_of
from stepwell.runner.state import NodeResults, NodeSummary, RunGraph
from stepwell.runner.walk import GraphWalk
from stepwell.scheduler.dispatch import Capacity
from stepwell.scheduler.nodes import final_status, inherited_status
from stepwell.store.journals import TaskJournal
from stepwell.store.trees import digest_of

_BATCHES = 8  # A map without `max_parallel` gets so many.


class MapShare(Struct, omit_defaults=True):
    """It says what became of some of a map's items, for the task that gathers the map."""

    outcomes: dict[int, TaskOutcome] = {}
    log: bytes = b""  # The items that ran have printed this.


class MapSplit(Struct):
    """The task that splits a map leaves this for its batches, and for the task that gathers."""

    started: float
    items: str  # This is their digest, as every task works them out again.
    listings: dict[str, NodeSummary]  # All tasks use them as they were at the split.
    reasons: list[Reason]
    reused: MapShare
    batches: list[list[int]]


class ShareRecorder(NodeRecorder):
    """It collects a share of a map and shows its progress, but writes nothing.

    The share is written whole when its batch has ended, so a batch that is cancelled leaves none.
    """

    def __init__(self, run: RunRecorder, graph: RunGraph, node: Node) -> None:
        super().__init__(run, graph, node)
        self._outcomes: dict[int, TaskOutcome] = {}
        self._log = bytearray()

    def share(self) -> MapShare:
        return MapShare(self._outcomes, bytes(self._log))

    def write_log(self, text: bytes) -> None:
        self._log += text

    def add(self, ended: Sequence[tuple[Task, TaskOutcome]]) -> None:
        for task, outcome in ended:
            if earlier := self._outcomes.get(task.index):
                outcome = replace(outcome, seconds=earlier.seconds + outcome.seconds)
            self._outcomes[task.index] = outcome

    def finish(self, status: StepStatus) -> None:
        self.record.status, self.record.seconds = status, time.time() - self.record.started
        self.publish()


class NodeRunner:
    """It plays a task's role for its node: it runs all of it, or splits, runs or gathers a map."""

    def __init__(
        self,
        spec: ExportedTaskSpec,
        walk: GraphWalk,
        journal: TaskJournal,
        progress: Progress,
        new_executor: Callable[[Post], Executor],
    ) -> None:
        self._spec, self._walk, self._journal = spec, walk, journal
        self._new_executor = new_executor
        self._recorders = RunRecorder(walk.setup, journal, progress)
        self.shared = SharedRun(walk, journal)
        self._mailbox = self.shared.mailbox
        self._node, self._listings, self._needs = self.shared.nodes[spec.step]
        self.batches = 0  # A split has made so many.

    def run(self, batch: int) -> StepStatus:
        """Give the node's status, which is `running` if it goes on in other tasks."""
        node, role = self._node, self._spec.role
        debug("this task has the role '%s' for %s", role, node.id)
        self.shared.catch_up()
        self._forget_earlier_try()
        if role == "batch":
            return self._run_batch(batch)
        summary = None
        try:
            status = self._gather() if role == "gather" else self._begin()
            # Every task can tell what is blocked, and a retry of the cause ends that.
            if status not in ("running", "blocked"):
                summary = self._walk.summary(node, status, self.shared.portable)
        except StepwellError as error:
            status = self._end("failed", failure_of(error, node))
            summary = NodeSummary(status)
        self._journal.flush()
        if summary:
            self._mailbox.put(file_name("ending", node.id), summary)
        return status

    def _forget_earlier_try(self) -> None:
        """The platform may be retrying the task, after which it runs the exit steps again."""
        shared, name = self.shared, self._node.id
        exits = (each for each, exported in shared.nodes.items() if exported.node.on_exit)
        outdated = [] if self._node.on_exit else list(exits)
        if self._spec.role in ("whole", "split"):
            earlier = shared.steps().get(name)
            unfinished = "running", "failed", "cancelled"
            self._walk.resumed = earlier is not None and earlier.status in unfinished
            self._mailbox.delete(file_name("split", name))
            outdated.append(name)
        for each in outdated:
            if shared.ended.pop(each, None):
                self._mailbox.delete(file_name("ending", each))

    def _begin(self) -> StepStatus:
        is_split = self._spec.role == "split"
        if self._node.on_exit:
            self.shared.give_up_on_the_rest(self._spec.platform)
        elif self._journal.was_cancelled:
            return self._end("cancelled")
        elif status := self._inherited():
            return self._end(status)
        self.shared.bring_upstream_files(self._node)
        for listing in self._listings:
            self.shared.make_listing(listing, is_shared=is_split)
        return self._split() if is_split else self._run_whole()

    def _inherited(self) -> StepStatus | None:
        statuses = self.shared.statuses()
        status = inherited_status(statuses[name] for name in self._needs)
        missing = [name for name in self._needs if statuses[name] == "waiting"]
        if missing and status != "blocked":
            raise self._unheard(f"the step '{missing[0]}'")
        return status

    def _unheard(self, what: str) -> StorageError:
        return StorageError(
            f"{self._walk.setup.store.volume.url()} has nothing from {what} of this run",
            "All tasks must see the same store: a bucket, or a folder that they all mount.",
        )

    def _end(self, status: StepStatus, failure: Failure | None = None) -> StepStatus:
        """End the node without running anything."""
        recorder = self._recorders.recorder(self._walk.graph, self._node)
        if failure:
            recorder.fail(failure)
        recorder.finish(status)
        return status

    def _drive(
        self, recorder: ShareRecorder | None = None, items: list[int] | None = None
    ) -> RunStatus:
        """Run the node, or as a batch only some `items` of it, which that `recorder` collects."""
        spec, cores = self._spec, usable_cores()
        # A target's resources are those of one step, and the task has no more.
        slots = 1 if spec.resources or spec.role == "batch" else cores
        cores = max(cores, math.ceil(spec.resources.get("cpus", 0)))
        capacity = Capacity(slots, cores, gpus=usable_gpus())
        new_recorder = (lambda *_: recorder) if recorder else None
        driver = Driver(self._walk, self._recorders, capacity, self._new_executor, new_recorder)
        return driver.run([self._node], items, earlier=self.shared.status(with_exits=False))

    def _run_whole(self) -> StepStatus:
        ended = self._drive()
        if ended in ("failed", "cancelled"):
            return ended
        if self._node.is_step:
            return self._recorders.steps[0].status
        return "ran" if self._node.id in self._walk.graph.usable else "skipped"

    def _split(self) -> StepStatus:
        node, ended = self._node, self.shared.ended
        recorder = ShareRecorder(self._recorders, self._walk.graph, node)
        to_run = list(self._walk.prepare(node, recorder).to_run)
        # Each batch runs one item at a time, so their number is the most that run at once.
        limits = node.options.max_parallel, self._spec.max_parallel
        self.batches = min(len(to_run), min(filter(None, limits), default=_BATCHES))
        recorder.record.status = "running"
        recorder.publish()
        self._journal.append(recorder.record)
        split = MapSplit(
            started=recorder.record.started,
            items=_items_digest(self._walk.graph.results[node.id]),
            listings={each.id: ended[each.id] for each in self._listings if each.id in ended},
            reasons=recorder.record.reasons,
            reused=recorder.share(),
            batches=[to_run[first :: self.batches] for first in range(self.batches)],
        )
        self._mailbox.put(file_name("split", node.id), split)
        return "running"

    def _take_split(self) -> MapSplit | None:
        [split] = self._mailbox.get(MapSplit, [file_name("split", self._node.id)])
        if split:
            self.shared.ended.update(split.listings)
            self.shared.bring_upstream_files(self._node)
        return split

    def _checked_tasks(self, split: MapSplit) -> NodeResults:
        """Make the map's tasks, and see that its items are those that were split."""
        results = self._walk.make_tasks(self._node)
        is_comparable = not any(task.item and task.item.unhashable for task in results.tasks)
        total = len(split.reused.outcomes) + sum(map(len, split.batches))
        if len(results.tasks) != total or (is_comparable and _items_digest(results) != split.items):
            raise UsageError(
                f"the items of '{self._node.id}' differ between its tasks",
                "Every task traces the pipeline's body again. Make the items in a step.",
                self._node.where,
            )
        return results

    def _run_batch(self, number: int) -> StepStatus:
        if not (split := self._take_split()):
            raise self._unheard(f"the task that splits '{self._node.id}'")
        self._checked_tasks(split)
        recorder = ShareRecorder(self._recorders, self._walk.graph, self._node)
        items = split.batches[number]
        if self._journal.was_cancelled or self._drive(recorder, items) == "cancelled":
            return "cancelled"
        if failure := recorder.record.failure:
            raise StepwellError(failure.message, failure.hint)
        self._mailbox.put(file_name("share", (self._node.id, number)), recorder.share())
        return "running"

    def _gather(self) -> StepStatus:
        node, walk = self._node, self._walk
        if not (split := self._take_split()):
            # The step ended where it was to be split.
            if (status := self.shared.statuses()[node.id]) == "waiting":
                raise self._unheard(f"the task that splits '{node.id}'")
            return status
        names = [file_name("share", (node.id, number)) for number in range(len(split.batches))]
        found = self._mailbox.get(MapShare, names)
        if None in found:
            raise self._unheard(f"a batch of '{node.id}'")
        walk.resumed = self.shared.ended.pop(node.id, None) is not None
        results, recorder = self._checked_tasks(split), self._recorders.recorder(walk.graph, node)
        recorder.begin(results)
        recorder.record.started = split.started
        results.add_reasons(split.reasons)
        shares = [split.reused, *filter(None, found)]
        for share in shares:
            recorder.write_log(share.log)
            walk.add(
                node, [(results.tasks[i], each) for i, each in share.outcomes.items()], recorder
            )
        endings = Counter(results.ending(o) for share in shares for o in share.outcomes.values())
        status = final_status(walk.works([node])[0], endings)
        walk.finish(node, status)
        recorder.finish(status)
        return status


def _items_digest(results: NodeResults) -> str:
    return digest_of([task.item.digest for task in results.tasks if task.item])
