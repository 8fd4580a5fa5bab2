"""Choosing each task's stream of random numbers, from its place in the run."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from stepwell.authoring.context import current_task
from stepwell.model.graph import Node, references
from stepwell.model.randomness import OBJECTS, Stream
from stepwell.model.values import Value
from stepwell.runner.wiring import Wiring

# A generator's name, and the round of its seed.
Draw = tuple[str, int]


class Streams:
    """`used` gives the generators that a step which has ended drew from or copied."""

    def __init__(self, wiring: Wiring, used: Callable[[str], Collection[str]]) -> None:
        self._wiring = wiring
        self._used = used
        self._outer = _outer_position()
        # By node that has ended: what it and the nodes upstream of it have drawn from.
        self.drawn: dict[str, frozenset[Draw]] = {}
        self._kept: dict[str, tuple[str, ...]] = {}

    def of_step(self, node: Node, arguments: Mapping[str, Value]) -> Stream:
        self._kept[node.id] = kept = self._keeps(node)
        return Stream(self._outer + node.id, kept, self._shared(node, arguments))

    def of_items(
        self, node: Node, fixed: Mapping[str, Value], items: Sequence[Value]
    ) -> list[Stream]:
        self._drawn_before(node)
        shared = tuple(name for name, value in fixed.items() if value.generators)
        name = next(iter(node.arguments))
        if any(item.generators for item in items) and self._items_share(node, name, items):
            shared += (name,)
        counts: Counter[str] = Counter()
        streams = []
        for item in items:
            label = f"{self._outer}{node.id} {item.digest} {counts[item.digest]}"
            streams.append(Stream(label, (), shared))
            counts[item.digest] += 1
        return streams

    def drawn_by_now(self, name: str) -> frozenset[Draw]:
        """What a node that has ended, and those upstream of it, have drawn from."""
        if name not in self.drawn:
            node = self._wiring.nodes[name]
            own = {_draw(node, generator) for generator in self._used_within(name)}
            self.drawn[name] = self._drawn_before(node) | own
        return self.drawn[name]

    def _drawn_before(self, node: Node) -> frozenset[Draw]:
        return frozenset().union(*map(self.drawn_by_now, self._wiring.needs_of(node)))

    def _used_within(self, name: str) -> set[str]:
        """A dynamic pipeline answers for its body and for all that this called."""
        used: set[str] = set()
        pending = [name]
        for each in pending:
            used.update(self._used(each))
            if graph := self._wiring.expansions.get(each):
                used.update(graph.used_generators)
                pending += (node.id for node in graph.nodes)
        return used

    def _keeps(self, node: Node) -> tuple[str, ...]:
        """The generators that are where the plain script would have them."""
        if node.on_exit:
            return ()
        sharing, drawn = node.sharing, self._drawn_before(node)
        kept = [name for name, seed in sharing.seeds.items() if seed.follows_all]
        # A dynamic body hands on the global generators as it has them, but not the objects.
        parent = self._wiring.parents.get(node.id)
        is_inherited = parent is None or (
            OBJECTS in self._kept[parent.id]
            and OBJECTS not in self._wiring.expansions[parent.id].used_generators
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
        is_dynamic = self._wiring.nodes[source].kind == "dynamic"
        return is_dynamic or any(name.endswith(OBJECTS) for name in self._used(source))

    def _items_share(self, node: Node, name: str, items: Sequence[Value]) -> bool:
        if self._is_shared(node, name):
            return True
        # Of the items that one step made, only their states tell whether they have one generator.
        sources = (self._wiring.nodes[each] for each in references(node.arguments[name]))
        states = [state for item in items for state in item.generators]
        return any(each.kind == "step" for each in sources) and len(set(states)) < len(states)


def _outer_position() -> str:
    """For a run inside a step, what tells its generators from those of the step's other calls."""
    if not current_task().store:
        return ""
    from stepwell.execute.process.randomness import Generators

    return Generators.current.position() if Generators.current else ""


def _draw(node: Node, generator: str) -> Draw:
    seed = node.sharing.seeds.get(generator)
    return generator, seed.round if seed else 0
