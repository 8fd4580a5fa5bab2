"""The session of one task. It knows the whole graph, and drives one node of it."""

from collections.abc import Callable, Collection, Mapping

from stepwell.backends.local.target import LocalTarget
from stepwell.integrations.exports.runtime.exchange import Ending
from stepwell.integrations.exports.runtime.order import ExportedTaskSpec
from stepwell.integrations.exports.runtime.parts import ancestors, inherited, parts_of, statuses_of
from stepwell.jobs.porting import InputUploader
from stepwell.jobs.targets import ComputeTarget, image_identity
from stepwell.model.graph import Node
from stepwell.model.reads import Read
from stepwell.model.records import MetricPoint, RunStatus, StepStatus
from stepwell.model.values import REFERENCE, Value
from stepwell.reuse import written
from stepwell.reuse.tasks import Call, Task
from stepwell.reuse.visibility import TargetVisibility
from stepwell.runner.outcomes import Outcomes
from stepwell.runner.session import Session
from stepwell.runner.streams import Draw
from stepwell.runner.traced import TracedPipeline
from stepwell.store.store import Store


class _InTheImage(TargetVisibility):
    def settles(self, read: Read) -> bool:
        """A tag vouches for nothing, and here the libraries and programs can be looked at."""
        return False


class TaskSession(Session):
    def __init__(
        self,
        order: ExportedTaskSpec,
        run_id: str,
        traced: TracedPipeline,
        store: Store,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(traced, store, warn)
        self.order, self.run_id = order, run_id
        self.parts = parts_of(traced.graph)
        self.part = self.parts[order.step]
        self.nodes = [self.part.node]
        self.endings: dict[str, Ending] = {}
        self.was_cancelled = False
        self.listings: dict[str, Value] = {}
        self.indexes: Collection[int] | None = None  # of the items, in a batch of a map
        self._exported = {node.id for node in traced.graph.nodes}
        self._ancestors = ancestors(self.parts, order.step)
        self._porter = InputUploader(self, lambda path: not path.is_relative_to(self.root))

    def statuses(self) -> dict[str, StepStatus]:
        return statuses_of(self.parts, {name: each.status for name, each in self.endings.items()})

    def run_status(self, *, with_exits: bool = True) -> RunStatus:
        """If no more goes wrong."""
        names = (n for n in self.endings if with_exits or not self.parts[n].node.on_exit)
        ended = {self.endings[name].status for name in names}
        if self.was_cancelled or "cancelled" in ended:
            return "cancelled"
        return "failed" if "failed" in ended else "succeeded"

    def make_listing(self, listing: Node) -> None:
        """It stays unmade if what it needs gave no result."""
        statuses = self.statuses()
        if not inherited(statuses[name] for name in listing.needs()):
            self.listings[listing.id] = self._listed(listing)

    def bring_upstream_files(self) -> None:
        upstream = (self.endings[name] for name in self._ancestors if name in self.endings)
        for ending in upstream:
            self.bring_back(ending.written, "upstream")

    def portable(self, value: Value) -> Value:
        """For other tasks, each of which has its own copy of the project."""
        self.store.values.adopt(value, self.traced.literals)
        self._porter.upload([value])
        return self.store.values.embeddable(self._porter.portable(value))

    def ending(self, status: StepStatus) -> Ending:
        name = self.part.node.id
        views = {view: self._output(name, view) for view in self._views_in_use(name)}
        steps = {n: each for n, each in self.outcomes.items() if self.wiring.nodes[n].is_step}
        files = written.merged(file for each in steps.values() for file in each.files)
        return Ending(
            status,
            {view: self.portable(value) for view, value in views.items() if value},
            {n: each.metrics for n, each in steps.items() if not self.wiring.nodes[n].on_exit},
            [file for file in files if written.is_in_project(file.path)],
            sorted(self._used_generators(name)),
            sorted(self._drawn_by_now(name)),
            steps[name].effects.holds if name in steps else [],
        )

    def tasks(self, node: Node) -> Outcomes:
        self._recall_draws()
        for each in self.traced.graph.nodes if node is self.part.node else ():
            if each.id in self.endings:
                self.changes.note_holds(each, self.endings[each.id].holds)
        return super().tasks(node)

    def settle(self, status: RunStatus) -> None:
        super().settle(self.run_status(with_exits=False) if status == "succeeded" else status)

    def share(self, tasks: list[Task]) -> list[Task]:
        return tasks if self.indexes is None else [tasks[index] for index in self.indexes]

    def target(self, node: Node) -> str:
        """A dynamic pipeline's steps run where it does."""
        return super().target(node if node.id in self._exported else self.part.node)

    def _recall_draws(self) -> None:
        self.streams.drawn |= {n: frozenset(each.drawn) for n, each in self.endings.items()}

    def _drawn_by_now(self, name: str) -> Collection[Draw]:
        self._recall_draws()
        return self.streams.drawn_by_now(name)

    def _used_generators(self, node: str) -> Collection[str]:
        ending = self.endings.get(node)
        return ending.used_generators if ending else super()._used_generators(node)

    def _place(self, call: Call, site: ComputeTarget) -> None:
        order = self.order
        target = LocalTarget(python=order.python, env=order.env)
        call.resources = order.resources
        call.vantage = _InTheImage(image=image_identity(order.image, target, call.function))

    def _upstream_metrics(self, node: Node) -> dict[str, dict[str, list[MetricPoint]]]:
        found = super()._upstream_metrics(node)
        for name in self._ancestors:
            found |= self.endings[name].metrics if name in self.endings else {}
        return found

    def _output(self, node: str, view: str) -> Value | None:
        if node in self.usable:
            return super()._output(node, view)
        views: Mapping[str, Value] = self.endings[node].views if node in self.endings else {}
        value = self.listings.get(node) or views.get(view)
        return value and self.store.values.expanded(value)

    def _views_in_use(self, name: str) -> set[str]:
        graph = self.traced.graph
        values = [graph.result, *(v for node in graph.nodes for v in node.arguments.values())]
        paths = (
            part.path
            for value in values
            for part in value.walk()
            if part.codec == REFERENCE and part.location == name
        )
        return {str(path[0][1]) if path and path[0][0] == "view" else "" for path in paths}
