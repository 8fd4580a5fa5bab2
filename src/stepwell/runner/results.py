"""The outcomes of a node's tasks are gathered here into its value, its metrics and its effects."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from stepwell.model.records import Failure, MetricPoint, Reason, Result, StepStatus, StoredFile
from stepwell.model.sharing import Effects, Hold
from stepwell.model.tasks import TaskOutcome
from stepwell.model.values import LIST, TUPLE, Value
from stepwell.reuse import written
from stepwell.reuse.kinds import FileContent, OutputFile, PathType, RandomDraw
from stepwell.reuse.tasks import Call, Task
from stepwell.scheduler.messages import TaskEnding
from stepwell.store import trees

_MOST_REASONS = 20
_MOST_EFFECTS = 100

# These are the series of one step, by the index of the item, or by "" for a plain step.
StepMetrics = dict[str, list[MetricPoint]]
# This is a generator's name, and the round of its seed.
Draw = tuple[str, int]


class NodeSummary(Struct, omit_defaults=True):
    """It holds all that later nodes may use of a node that has ended in another process."""

    status: StepStatus
    views: dict[str, Value] = {}  # Its value is under "". A map also has `pairs` and `failed`.
    metrics: dict[str, StepMetrics] = {}  # A dynamic pipeline has those of all its steps.
    written: list[StoredFile] = []  # It wrote these into that process's copy of the project.
    used_generators: list[str] = []
    drawn: list[Draw] = []  # It or a node upstream drew from these.
    holds: list[Hold] = []  # Its result has these objects in common with its arguments.


class StepEffects:
    """It sums up what the tasks of a step changed in place and handed on, for `CopyReview`."""

    def __init__(self) -> None:
        # These two have the marks of the objects, by the argument or global that holds them.
        self.changed: dict[str, list[str]] = {}
        self.trained: dict[str, list[str]] = {}
        self.altered: set[str] = set()  # More was done to these subjects than to fill a gap.
        self.holds: list[Hold] = []
        self.has_others = False  # A task returned or wrote something.
        self.has_metrics = False
        self.has_log = False

    def add(self, result: Result) -> None:
        effects = result.effects or Effects()
        for own, new in ((self.changed, effects.changed), (self.trained, effects.trained)):
            for subject, marks in new.items():
                own[subject] = list(dict.fromkeys([*own.get(subject, ()), *marks]))[:_MOST_EFFECTS]
        self.altered.update(effects.changed.keys() - effects.filled)
        room = max(0, _MOST_EFFECTS - len(self.holds))
        self.holds += islice((each for each in effects.holds if each not in self.holds), room)
        self.has_metrics |= bool(result.metrics)
        self.has_log |= bool(result.log)
        self.has_others = self.has_others or bool(
            result.value is None
            or result.value.text != "null"
            or result.outputs
            or result.written
            or result.uncheckable
            or any(read.kind == OutputFile.name for read in result.reads)
        )


class NodeResults:
    """It holds a node's tasks, and what those have given so far.

    A map may have a million results, so it keeps only the parts of each that the run needs later.
    With `keeps_all`, it keeps them whole in `kept`.
    """

    def __init__(self, call: Call, tasks: list[Task], root: str, *, keeps_all: bool) -> None:
        self.call = call
        self.tasks = tasks
        self.is_map = call.node.kind == "map"
        self.kept: list[tuple[Task, Result]] = []
        self.failures: dict[int, Failure] = {}
        self.metrics: StepMetrics = {}
        self.reasons: dict[Reason, None] = {}
        self.files: list[StoredFile] = []  # This is what the tasks did to paths, in turn.
        self.files_read: set[str] = set()
        self.effects = StepEffects()
        self.used_generators: set[str] = set()
        self._root = root
        self._keeps_all = keeps_all
        self._values: dict[int, Value] = {}
        self._views: dict[str, Value] = {}
        self._counts: Counter[str] = Counter()
        self._has_reasons_of_job = False

    def add_reasons(self, reasons: Iterable[Reason]) -> None:
        """Note why a task runs. A map's items may each have their own, so it keeps the first."""
        for reason in reasons:
            if not self.is_map or len(self.reasons) < _MOST_REASONS:
                self.reasons[reason] = None

    def add_reasons_of_job(self, reasons: Iterable[Reason]) -> None:
        """Let a job's reasons replace the driver's, as a job can check all reads."""
        if not self._has_reasons_of_job:
            self.reasons.clear()
            self._has_reasons_of_job = True
        self.add_reasons(reasons)

    def add(self, task: Task, outcome: TaskOutcome) -> None:
        item = str(task.index) if self.is_map else ""
        metrics = (outcome.result or outcome).metrics
        # An attempt that failed before it logged anything takes nothing away from an earlier one.
        if outcome.result or metrics:
            self.metrics.pop(item, None)
        if metrics:
            self.metrics[item] = metrics
        if outcome.result:
            self._add_result(task, outcome.result, outcome.reused)
        elif outcome.failure:
            self.failures[task.index] = outcome.failure

    def ending(self, outcome: TaskOutcome) -> TaskEnding:
        """Put an outcome in the scheduler's terms. A reused Skip still skips a plain step."""
        assert outcome.status != "stopped"
        is_reused = outcome.reused and (outcome.status == "done" or self.is_map)
        return "reused" if is_reused else outcome.status

    def counts(self) -> dict[str, int]:
        return {"ran": 0, "reused": 0, "failed": len(self.failures)} | self._counts

    def view(self, name: str = "") -> Value | None:
        """Give the step's value, or a map's `pairs` or `failed`."""
        if not self.is_map:
            return self._values.get(0)
        if name not in self._views:
            self._views[name] = trees.combined(LIST, self._entries(name), self._root)
        return self._views[name]

    def _add_result(self, task: Task, result: Result, reused: bool) -> None:
        self._counts["skipped" if result.value is None else "reused" if reused else "ran"] += 1
        if result.value is not None:
            self._values[task.index] = result.value
        if self._keeps_all:
            self.kept.append((task, result))
        self.files += result.written
        self.effects.add(result)
        written.note_begun(result.written, self._root)
        for read in result.reads:
            if read.kind == RandomDraw.name:
                self.used_generators.add(read.subject)
            elif read.kind in (FileContent.name, PathType.name):
                self.files_read.add(read.subject)

    def _entries(self, view: str) -> list[Value]:
        items = [task.item for task in self.tasks if task.item]
        if view == "failed":
            return [items[index] for index in sorted(self.failures)]
        results = sorted(self._values.items())
        if view == "pairs":
            return [trees.combined(TUPLE, [items[i], result], self._root) for i, result in results]
        return [result for _, result in results]
