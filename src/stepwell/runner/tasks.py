"""A node whose arguments are known becomes tasks here, each with its key and its random stream."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from stepwell.authoring.context import current_task
from stepwell.model.graph import Node, references
from stepwell.model.metrics import step_metrics
from stepwell.model.records import RunStatus
from stepwell.model.sharing import OBJECTS, RandomStream
from stepwell.model.values import Value
from stepwell.reuse.tasks import Call, Task
from stepwell.runner.state import Draw, RunGraph, RunSetup


class TaskMaker:
    """It describes the call of each node, and makes the tasks of that call."""

    def __init__(self, setup: RunSetup, graph: RunGraph, repeats: "RepeatKeys") -> None:
        self._setup = setup
        self._graph = graph
        self.streams = StreamChooser(graph)
        self._repeats = repeats

    def call(self, node: Node, fixed: dict[str, Value], status: RunStatus, resumed: bool) -> Call:
        """Describe what the tasks of a node share. `status` is the run's, for an exit step."""
        setup, traced = self._setup, self._setup.traced
        request = traced.request
        is_refreshed = node.id in request.refresh or node.name in request.refresh

        @cache
        def metrics() -> dict[str, dict[str, object]]:
            found = self._graph.upstream_metrics(node)
            return {name: step_metrics(found[name]) for name in sorted(found)}

        return Call(
            node=node,
            function=traced.program.function(node.callee),
            fixed=fixed,
            facts={
                "run_id": setup.run_id,
                "step_id": node.id,
                "step_name": node.name,
                "experiment": traced.experiment,
                "status": status,
            },
            labels=request.labels,
            metrics=metrics,
            folder=setup.folder(node),
            resumed=resumed,
            siblings=request.siblings,
            forced="--no-cache" if request.no_cache else "--refresh" if is_refreshed else "",
        )

    def tasks(self, call: Call, items: list[Value] | None) -> list[Task]:
        """Make a task for each of a map's items, or the one task of any other node."""
        setup, node, keys = self._setup, call.node, self._setup.current.keys
        if target := setup.placement.target(node):
            setup.placement.place(call, target, setup.store)
            is_job = target.runs_jobs(call.function)
            call.visibility.env = {
                **call.visibility.env,
                **setup.traced.program.variables_of(node.callee, is_job),
            }
        if items is None:
            tasks, streams = [keys.task(call)], [self.streams.of_step(node, call.fixed)]
        else:
            tasks = [keys.task(call, index, item) for index, item in enumerate(items)]
            streams = self.streams.of_items(node, call.fixed, items)
        for task, stream in zip(tasks, streams, strict=True):
            task.stream = stream
        if node.is_step:
            self._repeats.tell_apart(node, tasks)
        return tasks


class RepeatKeys:
    """It keeps equal calls apart, so that five trials are five results, and are reused as five.

    A call's key has its count among the equal calls that are written alike, and among the equal
    items of its map. Calls that only turn out to be equal reach the driver in any order. The first
    takes the plain key, and each other takes one with its step's id, which later runs find again.
    """

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self._owners: dict[str, str] = {}  # By key, this node has taken it.
        nodes = setup.traced.graph.nodes
        self._is_dynamic = any(node.kind == "dynamic" for node in nodes)
        # This reads the code before any step can edit a source file, or what a global came from.
        self._callers = Counter(self._code_of(node) for node in nodes if node.is_step)

    def tell_apart(self, node: Node, tasks: Sequence[Task]) -> None:
        store, keys, calls = self._setup.store, self._setup.current.keys, node.sharing.repeat
        counts: Counter[str] = Counter()
        numbers = []
        for task in tasks:
            numbers.append(items := counts[task.key])
            counts[task.key] += 1
            if calls or items:
                keys.repeat(task, f"{calls}.{items}")
        if not tasks or not (self._is_dynamic or self._callers[self._code_of(node)] > 1):
            return  # No other step calls its function.
        repeats = [f"{node.id} {number}" for number in numbers]
        own = [keys.key(task, repeat=repeat) for task, repeat in zip(tasks, repeats, strict=True)]
        stored = [None] * len(own) if store.is_new else store.results.newest(own)
        for task, repeat, found in zip(tasks, repeats, stored, strict=True):
            if found or self._owners.setdefault(task.key, node.id) != node.id:
                keys.repeat(task, repeat)

    def _code_of(self, node: Node) -> str:
        function = self._setup.traced.program.function(node.callee)
        return self._setup.current.book.of_task(function, (), node.callee).digest


class StreamChooser:
    """It chooses each task's stream of random numbers, from the task's place in the graph."""

    def __init__(self, graph: RunGraph) -> None:
        self._graph = graph
        self._outer = _outer_position()
        self._drawn: dict[str, frozenset[Draw]] = {}
        self._kept: dict[str, tuple[str, ...]] = {}  # By node, this is what `_keeps` gave.

    def of_step(self, node: Node, arguments: Mapping[str, Value]) -> RandomStream:
        self._kept[node.id] = kept = self._keeps(node)
        return RandomStream(self._outer + node.id, kept, self._shared(node, arguments))

    def of_items(
        self, node: Node, fixed: Mapping[str, Value], items: Sequence[Value]
    ) -> list[RandomStream]:
        self._drawn_before(node)
        shared = tuple(name for name, value in fixed.items() if value.generators)
        name = next(iter(node.arguments))
        if any(item.generators for item in items) and self._items_share(node, name, items):
            shared += (name,)
        counts: Counter[str] = Counter()
        streams = []
        for item in items:
            label = f"{self._outer}{node.id} {item.digest} {counts[item.digest]}"
            streams.append(RandomStream(label, (), shared))
            counts[item.digest] += 1
        return streams

    def drawn_by_now(self, name: str) -> frozenset[Draw]:
        """Say what a node that has ended, and those upstream of it, have drawn from."""
        if name in self._graph.elsewhere:
            return frozenset(self._graph.elsewhere[name].drawn)
        if name not in self._drawn:
            node = self._graph.nodes[name]
            own = {_draw(node, generator) for generator in self._used_within(node)}
            self._drawn[name] = self._drawn_before(node) | own
        return self._drawn[name]

    def _drawn_before(self, node: Node) -> frozenset[Draw]:
        return frozenset().union(*map(self.drawn_by_now, self._graph.needs_of(node)))

    def _used_within(self, node: Node) -> set[str]:
        """Name the generators that a node used. A dynamic pipeline answers for all its nodes."""
        used: set[str] = set()
        for each in self._graph.within(node):
            used.update(self._graph.used_generators(each.id))
            if made := self._graph.expansions.get(each.id):
                used.update(made.used_generators)
        return used

    def _keeps(self, node: Node) -> tuple[str, ...]:
        """Name the generators that are where the plain script would have them."""
        if node.on_exit:
            return ()
        sharing, drawn = node.sharing, self._drawn_before(node)
        kept = [name for name, seed in sharing.seeds.items() if seed.follows_all]
        # A dynamic body hands on the global generators as it has them, but not the objects.
        parent = self._graph.parents.get(node.id)
        is_inherited = parent is None or (
            OBJECTS in self._kept[parent.id]
            and OBJECTS not in self._graph.expansions[parent.id].used_generators
        )
        kept += [OBJECTS] if sharing.follows_all and is_inherited and not self._outer else []
        return tuple(name for name in kept if _draw(node, name) not in drawn)

    def _shared(self, node: Node, arguments: Mapping[str, Value]) -> tuple[str, ...]:
        holders = (name for name, value in arguments.items() if value.generators)
        return tuple(name for name in holders if self._is_shared(node, name))

    def _is_shared(self, node: Node, name: str) -> bool:
        # A step may have handed on a generator that it had in common with others.
        sources = references(node.arguments[name])
        return name in node.sharing.shared or any(map(self._may_hand_on, sources))

    def _may_hand_on(self, source: str) -> bool:
        is_dynamic = self._graph.nodes[source].kind == "dynamic"
        return is_dynamic or any(
            name.endswith(OBJECTS) for name in self._graph.used_generators(source)
        )

    def _items_share(self, node: Node, name: str, items: Sequence[Value]) -> bool:
        if self._is_shared(node, name):
            return True
        # Of the items that one step made, only their states tell whether they have one generator.
        sources = (self._graph.nodes[each] for each in references(node.arguments[name]))
        states = [state for item in items for state in item.generators]
        return any(each.kind == "step" for each in sources) and len(set(states)) < len(states)


def _outer_position() -> str:
    """Give what tells the streams of a run inside a step from those of the step's other runs."""
    if not current_task().store:
        return ""
    from stepwell.execute.process.randomness import SharedGenerators

    return SharedGenerators.current.position() if SharedGenerators.current else ""


def _draw(node: Node, generator: str) -> Draw:
    seed = node.sharing.seeds.get(generator)
    return generator, seed.round if seed else 0
