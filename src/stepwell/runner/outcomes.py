"""What a step's tasks gave, gathered into the step's value and metrics."""

from collections import Counter
from collections.abc import Iterable

from stepwell.model.records import Failure, MetricPoint, Reason, Result, StoredFile
from stepwell.model.values import LIST, TUPLE, Value
from stepwell.reuse import written
from stepwell.reuse.tasks import Task
from stepwell.runner.effects import StepEffects
from stepwell.store import trees

_MOST_REASONS = 20


class Outcomes:
    def __init__(self, tasks: list[Task], is_map: bool, root: str) -> None:
        self.tasks = tasks
        self.is_map = is_map
        self._root = root
        self._values: dict[int, Value] = {}
        self._views: dict[str, Value] = {}
        self._counts: Counter[str] = Counter()
        self.failures: dict[int, Failure] = {}
        self.metrics: dict[str, list[MetricPoint]] = {}
        self.reasons: dict[Reason, None] = {}
        self.files: list[StoredFile] = []  # what its tasks did to paths, in turn
        self.effects = StepEffects()
        self.used_generators: set[str] = set()
        self.results: list[tuple[Task, Result]] | None = None  # if somebody wants them kept
        self.files_read: set[str] = set()
        self.files_written: set[tuple[str, str]] = set()  # with their digests
        self.files_appended: set[str] = set()

    def add_reasons(self, reasons: Iterable[Reason]) -> None:
        """A map's items may each have their own, so only the first of those are kept."""
        for reason in reasons:
            if not self.is_map or len(self.reasons) < _MOST_REASONS:
                self.reasons[reason] = None

    def add(self, task: Task, result: Result, reused: bool) -> None:
        self._counts["skipped" if result.value is None else "reused" if reused else "ran"] += 1
        if result.value is not None:
            self._values[task.index] = result.value
        if self.results is not None:
            self.results.append((task, result))
        self.set_metrics(task, result.metrics)
        self.files += result.written
        self.effects.add(result)
        for file in result.written:
            if file.appended:
                self.files_appended.add(file.path)
            elif file.digest:
                self.files_written.add((file.path, file.digest))
        written.note_begun(result.written, self._root)
        self.used_generators.update(r.subject for r in result.reads if r.kind == "stream")
        self.files_read.update(r.subject for r in result.reads if r.kind in ("file", "path"))

    def set_metrics(self, task: Task, points: list[MetricPoint]) -> None:
        item = str(task.index) if self.is_map else ""
        self.metrics.pop(item, None)
        if points:
            self.metrics[item] = points

    def counts(self) -> dict[str, int]:
        counts = {"ran": 0, "reused": 0, "failed": len(self.failures)}
        return counts | self._counts

    def view(self, name: str = "") -> Value | None:
        """The step's value, or a map's `pairs` or `failed`."""
        if not self.is_map:
            return self._values.get(0)
        if name not in self._views:
            self._views[name] = trees.combined(LIST, self._entries(name), self._root)
        return self._views[name]

    def _entries(self, view: str) -> list[Value]:
        items = [task.item for task in self.tasks if task.item]
        if view == "failed":
            return [items[index] for index in sorted(self.failures)]
        results = sorted(self._values.items())
        if view == "pairs":
            return [trees.combined(TUPLE, [items[i], result], self._root) for i, result in results]
        return [result for _, result in results]
