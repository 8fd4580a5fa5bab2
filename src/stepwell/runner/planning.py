"""What a run would do. No step runs, and nothing is written."""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from stepwell.authoring.binding import caller
from stepwell.authoring.data import Data
from stepwell.loading.mistakes import users_mistakes
from stepwell.loading.tracer import GraphTracer, source_value
from stepwell.model.errors import StepwellError
from stepwell.model.graph import Node, references
from stepwell.model.records import Reason
from stepwell.model.values import DICT, Value
from stepwell.reports import stored_data
from stepwell.reuse.decision import setting_reason
from stepwell.runner.session import Session
from stepwell.runner.traced import TracedPipeline
from stepwell.store.store import Store

Verdict = Literal["reused", "will_run", "depends", "skipped", "will_fail"]


@dataclass
class Planned:
    id: str
    name: str
    target: str
    backend: str
    status: Verdict = "reused"
    reasons: list[Reason] = field(default_factory=list)
    depends_on: list[str] = field(default_factory=list)
    items: dict[str, int] | None = None
    error: str = ""


def plan(traced: TracedPipeline, warn: Callable[[str], None]) -> list[Planned]:
    settings = traced.settings
    with closing(Store(settings.store, settings.root, create=False)) as store:
        session = Session(traced, store, warn, dry=True)
        with closing(session.resolver.packer):
            return _Planner(session).plan()


class _Planner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._pending = deque(session.traced.graph.nodes)
        self._planned: dict[str, Planned] = {}

    def plan(self) -> list[Planned]:
        while self._pending:
            node = self._pending.popleft()
            target = self._session.target(node)
            backend = self._session.sites[target].target.backend
            planned = self._planned[node.id] = Planned(node.id, node.name, target, backend)
            try:
                self._decide(node, planned)
            except StepwellError as error:
                planned.status, planned.error = "will_fail", error.message
        return [each for each in self._planned.values() if self._is_shown(each.id)]

    def _is_shown(self, name: str) -> bool:
        """A dynamic pipeline stands for its steps while they can't be known."""
        wiring, status = self._session.wiring, self._planned[name].status
        node = wiring.nodes[name]
        unknown = node.kind == "dynamic" and name not in wiring.results
        return node.is_step or unknown or status == "will_fail"

    def _decide(self, node: Node, planned: Planned) -> None:
        session = self._session
        expanded = session.wiring.results.get(node.id)
        needs = [] if node.on_exit else references(expanded) if expanded else node.needs()
        upstream = [self._planned[name] for name in needs]
        waiting = [each for each in upstream if each.status != "reused"]
        setting = node.is_step and setting_reason(session.call(node, {}))
        if any(each.status == "skipped" for each in waiting):
            planned.status = "skipped"
        elif waiting or node.on_exit:
            names = (n for e in waiting for n in ([e.id] if self._is_shown(e.id) else e.depends_on))
            planned.depends_on = list(dict.fromkeys(names))
            planned.status = "will_run" if setting else "depends"
            planned.reasons = [setting] if setting else []
        elif session.settle_wiring(node):
            return
        elif node.kind == "dynamic":
            self._expand(node)
        else:
            self._look_up(node, planned)

    def _look_up(self, node: Node, planned: Planned) -> None:
        session = self._session
        outcomes = session.tasks(node)
        decisions = session.judge.decide(outcomes.tasks)
        for task, decision in zip(outcomes.tasks, decisions, strict=True):
            outcomes.add_reasons(decision.reasons)
            if decision.result:
                outcomes.add(task, decision.result, reused=True)
        session.changes.review(node, outcomes)
        misses = sum(not decision.result for decision in decisions)
        if outcomes.is_map:
            planned.items = {"will_run": misses, "reused": len(decisions) - misses}
        if misses:
            planned.status, planned.reasons = "will_run", list(outcomes.reasons)
            if all(reason.kind == "unseen" for reason in planned.reasons):
                planned.status = "depends"
        elif outcomes.view() is None:
            planned.status = "skipped"
        else:
            session.usable[node.id] = outcomes

    def _expand(self, node: Node) -> None:
        from stepwell.execute.process.randomness import Generators

        session, traced = self._session, self._session.traced
        (task,) = session.tasks(node).tasks
        together = Value(DICT, parts=list(task.arguments.values()), keys=list(task.arguments))
        arguments = session.resolver.load(together, brings=True)

        def bound(data: Data) -> Value:
            return stored_data.bound_value(data) or source_value(data, data._where)

        generators = Generators(node.sharing.seeds)
        generators.begin(task.stream)
        generators.share_arguments(arguments)
        shared, anchors = generators.shared_objects(), session.resolver.anchors
        tracer = GraphTracer(traced.program, traced.literals, bound, shared, lambda: anchors)
        recording = traced.program.states.recording_dynamic(
            node.callee, task.call.function, arguments.values(), undo=True
        )
        with recording, users_mistakes(traced.project, f"tracing '{node.name}'"):
            graph = tracer.trace(lambda: caller(task.call.function)(arguments), arguments)
        graph.used_generators = [name for kind, name in generators.end() if kind == "stream"]
        session.wiring.expand(node, graph)
        self._pending.extendleft(reversed([*graph.nodes, node]))
