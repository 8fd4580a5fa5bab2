"""What the calls of a pipeline's body have in common: generators, and being written alike."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stepwell.fingerprint import generators as g
from stepwell.fingerprint.files import digest_bytes
from stepwell.model.graph import Node
from stepwell.model.sharing import Seed
from stepwell.model.values import REFERENCE, Value
from stepwell.store.trees import digest_of


class _Order:
    """Tells whether each call follows all the earlier ones, from those that nothing follows yet."""

    def __init__(self) -> None:
        self._loose: set[str] = set()

    def add(self, node: str, needs: Iterable[str]) -> bool:
        self._loose.difference_update(needs)
        self._loose.add(node)
        return len(self._loose) == 1


class _Seeding:
    """The states that one global generator has had at the calls so far."""

    def __init__(self, at_start: Any) -> None:
        self._at_start = at_start
        self._state: Any = None
        self._text = self._digest = ""
        self._digests: set[str] = set()
        self._round = 0
        self._order = _Order()

    def at_call(self, generator: g.GlobalGenerator, node: str, needs: list[str]) -> Seed | None:
        if not generator.is_seeded():
            return None
        if (state := generator.state()) != self._state:
            self._state, self._text = state, json.dumps(state)
            self._digest = digest_bytes(self._text.encode())
            # After a new seed, what earlier calls drew makes no difference to a script.
            if self._digest not in self._digests and generator.is_fresh():
                self._round, self._order = self._round + 1, _Order()
            self._digests.add(self._digest)
        follows_all = self._order.add(node, needs)
        return Seed(self._text, self._digest, state != self._at_start, self._round, follows_all)


class Calls:
    """Fills in each node's `sharing` while a body is traced.

    `held_elsewhere` has the generator objects that calls outside this body have too.
    """

    def __init__(self, held_elsewhere: Sequence[object] = ()) -> None:
        self._held_elsewhere = held_elsewhere
        self._seedings = defaultdict(
            lambda: _Seeding(None),
            {name: _Seeding(each.state()) for name, each in g.global_generators().items()},
        )
        self._order = _Order()
        self._functions: dict[int, object] = {}
        self._nodes: list[Node] = []
        self._generators: dict[tuple[str, str], list[object]] = {}  # by node and argument
        self._signatures: dict[str, str] = {}
        self._repeats: Counter[str] = Counter()

    def add(self, node: Node, function: object, generators: Mapping[str, list[object]]) -> None:
        """`generators` has the generator objects in each argument."""
        sharing = node.sharing
        self._nodes.append(node)
        self._functions[id(function)] = function
        self._generators |= {(node.id, name): found for name, found in generators.items() if found}
        ignored = node.options.ignore
        keyed = [(n, self._signature(v)) for n, v in node.arguments.items() if n not in ignored]
        state = node.callee.state, hash(node.callee.changes)
        signature = self._signatures[node.id] = digest_of(id(function), state, node.kind, keyed)
        sharing.repeat = self._repeats[signature]
        self._repeats[signature] += 1
        # Nothing waits for an exit step, so it is no later call's predecessor.
        needs = node.needs()
        for name, generator in g.global_generators().items():
            seeding = _Seeding(None) if node.on_exit else self._seedings[name]
            if seed := seeding.at_call(generator, node.id, needs):
                sharing.seeds[name] = seed
        sharing.follows_all = not node.on_exit and self._order.add(node.id, needs)

    def close(self) -> None:
        """Mark the arguments that hold what another call, a global or a closure has too."""
        uses = Counter(id(each) for found in self._generators.values() for each in found)
        if uses:
            in_code = g.generators_of(g.project_modules(), *self._functions.values())
            held = (each.source for each in in_code)
            uses.update(map(id, (*held, *self._held_elsewhere)))
        wanted = [(node, *each) for node in self._nodes for each in _references(node)]
        whole = Counter(source for _, _, source, part in wanted if part is None)
        parts = Counter((source, part) for _, _, source, part in wanted)
        anyhow = Counter(source for _, _, source, _ in wanted)
        shared = {
            key for key, found in self._generators.items() if max(uses[id(f)] for f in found) > 1
        }
        for node, name, source, part in wanted:
            if (anyhow[source] if part is None else parts[source, part] + whole[source]) > 1:
                shared.add((node.id, name))
        for node in self._nodes:
            node.sharing.shared = [name for name in node.arguments if (node.id, name) in shared]

    def _signature(self, value: Value) -> object:
        if value.codec == REFERENCE:
            return self._signatures.get(value.location, value.location), value.path
        if not value.parts:
            return value.digest or value.location
        return value.own, value.keys, list(map(self._signature, value.parts))


def _references(node: Node) -> Iterator[tuple[str, str, str | None]]:
    """Each argument's name with the nodes that it takes from, and which part if only one."""
    for name, value in node.arguments.items():
        for part in value.walk():
            if part.codec == REFERENCE:
                is_single = part.path and part.path[0][0] != "view"
                is_single = is_single and not isinstance(part.path[0][1], list)
                yield name, part.location, repr(part.path[0]) if is_single else None
