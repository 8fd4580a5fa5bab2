"""This module finds what the calls of a pipeline's body share: random generators and objects.

In a plain script one call would affect the next through those, while each step works on its own
copy. What is noted here lets a run keep the script's random numbers apart, and notice a change that
another step would have seen.
"""

import json
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from stepwell.fingerprint.files import digest_bytes
from stepwell.fingerprint.generators import generators_of, global_generators, project_modules
from stepwell.fingerprint.values import buffers
from stepwell.fingerprint.values.holdings import SAMPLE, Holdings, marks_of, may_hold
from stepwell.fingerprint.values.names import portable_name
from stepwell.libraries.interface import GlobalGenerator
from stepwell.model.graph import Node
from stepwell.model.sharing import GLOBAL, INHERITED, RESULT, Origin, Seed, common_marks
from stepwell.model.values import REFERENCE, Value
from stepwell.store.trees import digest_of

_LATEST_HOLDERS = 2
_LATEST_VIEWS = 4


class _CallOrder:
    """This class tells whether each call depends on all the earlier ones."""

    def __init__(self) -> None:
        self._loose: set[str] = set()  # No call follows these yet.

    def add(self, node: str, needs: Iterable[str]) -> bool:
        self._loose.difference_update(needs)
        self._loose.add(node)
        return len(self._loose) == 1


class _SeedHistory:
    """This class follows the states that one global generator has had at the calls so far."""

    def __init__(self, at_start: Any) -> None:
        self._at_start = at_start
        self._state: Any = None
        self._text = self._digest = ""
        self._digests: set[str] = set()
        self._round = 0
        self._order = _CallOrder()

    def at_call(self, generator: GlobalGenerator, node: str, needs: list[str]) -> Seed | None:
        if not generator.is_seeded():
            return None
        if (state := generator.state()) != self._state:
            self._state, self._text = state, json.dumps(state)
            self._digest = digest_bytes(self._text.encode())
            # After a new seed, what earlier calls drew makes no difference to a script.
            if self._digest not in self._digests and generator.is_fresh():
                self._round, self._order = self._round + 1, _CallOrder()
            self._digests.add(self._digest)
        follows_all = self._order.add(node, needs)
        return Seed(self._text, self._digest, state != self._at_start, self._round, follows_all)


class GeneratorSharing:
    """This class fills in each node's `sharing` while a body is traced.

    `held_elsewhere` has the generator objects that calls outside this body have too.
    """

    def __init__(self, held_elsewhere: Sequence[object] = ()) -> None:
        self._held_elsewhere = held_elsewhere
        self._seedings = defaultdict(
            lambda: _SeedHistory(None),
            {name: _SeedHistory(each.state()) for name, each in global_generators().items()},
        )
        self._order = _CallOrder()
        self._functions: dict[int, object] = {}
        self._nodes: list[Node] = []
        # It has the generator objects by the node and the argument that hold them.
        self._generators: dict[tuple[str, str], list[object]] = {}
        self._signatures: dict[str, str] = {}
        self._repeats: Counter[str] = Counter()

    def add(self, node: Node, function: object, generators: Mapping[str, list[object]]) -> None:
        """Take a call. `generators` has the generator objects in each of its arguments."""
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
        for name, generator in global_generators().items():
            seeding = _SeedHistory(None) if node.on_exit else self._seedings[name]
            if seed := seeding.at_call(generator, node.id, needs):
                sharing.seeds[name] = seed
        sharing.follows_all = not node.on_exit and self._order.add(node.id, needs)

    def close(self) -> None:
        """Mark the arguments that hold what another call, a global or a closure has too."""
        uses = Counter(id(each) for found in self._generators.values() for each in found)
        if uses:
            in_code = generators_of(project_modules(), *self._functions.values())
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
            return self._signatures.get(value.node, value.node), value.path
        if not value.parts:
            return value.digest or value.location
        return value.own, value.keys, list(map(self._signature, value.parts))


def _references(node: Node) -> Iterator[tuple[str, str, str | None]]:
    """Yield each argument's name with a node that it takes from, and the part if it is one."""
    for name, value in node.arguments.items():
        for part in value.walk():
            if part.codec == REFERENCE:
                is_single = part.path and part.path[0][0] != "view"
                is_single = is_single and not isinstance(part.path[0][1], list)
                yield name, part.node, repr(part.path[0]) if is_single else None


class ObjectSharing:
    """This class finds the objects that an argument shares with other calls or with globals.

    It fills in each node's `origins` while a body is traced.
    """

    def __init__(self) -> None:
        # These three go by id. Each object is held, since its id could otherwise be used again.
        self._objects: dict[int, object] = {}
        # It has the first and the latest arguments that hold one, and whether it is all of each.
        self._holders: dict[int, tuple[tuple[str, bool], ...]] = {}
        # It has the first and the latest arrays and tensors that view one owner's memory.
        self._views: dict[int, list[int]] = defaultdict(list)
        self._recent: deque[list[int]] = deque(maxlen=2)
        self._nodes: list[Node] = []

    def inherit(self, arguments: Mapping[str, object]) -> None:
        """Take the arguments of a dynamic pipeline, before its body runs."""
        for name, argument in arguments.items():
            self._origins(INHERITED + name, argument, [])

    def add(self, node: Node, arguments: Mapping[str, object]) -> None:
        added: list[int] = []
        for name, argument in arguments.items():
            if origins := self._origins(f"{node.id} {name}", argument, added):
                node.origins[name] = origins
        self._release()
        self._recent.append(added)
        self._nodes += [node] if node.origins else []

    def _origins(self, own: str, argument: object, added: list[int]) -> list[Origin]:
        if not (may_hold(argument) and (held := Holdings(argument, SAMPLE)).objects):
            return []
        earlier = self._earlier(held)
        is_again = any(each.is_whole for each in earlier)
        for key, each in held.objects.items():
            if key not in self._objects:
                self._objects[key], self._holders[key] = each, ((own, each is argument),)
                added.append(key)
            elif not is_again:
                first, *others = self._holders[key]
                self._holders[key] = first, *others[-_LATEST_HOLDERS:], (own, each is argument)
        for each in held.buffers:
            if (owner := buffers.owner_of(each)) and id(each) not in (keys := self._views[owner]):
                keys[1:] = [*keys[1:][-_LATEST_VIEWS:], id(each)]
        return [Origin(own), *earlier]

    def close(self, returned: object) -> list[Origin]:
        """Add the globals that hold objects of the arguments, and give the result's origins."""
        of_result = self._origins(RESULT, returned, [])
        in_globals: dict[str, list[Origin]] = defaultdict(list)
        for module, loaded in project_modules().items() if self._objects else ():
            for name, value in list(vars(loaded).items()):
                if may_hold(value) and type(value) is not FunctionType and name[:2] != "__":
                    subject = f"{GLOBAL}{portable_name(module)}.{name}"
                    for found in self._earlier(Holdings(value, SAMPLE)):
                        in_globals[found.name].append(Origin(subject, found.marks, found.is_whole))
        for origins in (of_result, *(e for node in self._nodes for e in node.origins.values())):
            origins += [
                Origin(other.name, marks, own.is_whole and other.is_whole)
                for own in origins
                for other in in_globals.get(own.name, ())
                if (marks := common_marks(own.marks, other.marks)) != []
            ]
        self._objects.clear()
        return of_result

    def _earlier(self, held: Holdings) -> list[Origin]:
        shared: dict[str, list[object]] = defaultdict(list)
        for key in (key for key in held.objects if key in self._objects):
            for name, _ in self._holders[key]:
                shared[name].append(held.objects[key])
        for view, other in self._overlaps(held):
            for name, _ in self._holders[id(other)]:
                shared[name] += view, other
        return [
            Origin(name)
            if (name, True) in self._holders.get(id(held.value), ())
            else Origin(name, marks_of(objects), is_whole=False)
            for name, objects in shared.items()
        ]

    def _overlaps(self, held: Holdings) -> Iterator[tuple[object, object]]:
        """Yield each new view of memory, such as a slice, with each earlier one it overlaps."""
        for view in (each for each in held.buffers if id(each) not in self._objects):
            keys = self._views.get(buffers.owner_of(view), ())
            known = [self._objects[key] for key in keys if key in self._objects]
            yield from ((view, other) for other in buffers.overlapping(known, [view]) if known)

    def _release(self) -> None:
        """Let go of what the body has dropped, so that a loop over large values fits in memory."""
        for key in (key for added in self._recent for key in added if key in self._objects):
            if sys.getrefcount(self._objects[key]) <= 2:  # The dict and this call hold it.
                del self._objects[key], self._holders[key]
