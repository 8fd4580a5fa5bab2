"""Which of the objects that a pipeline's body passes to a call other calls or globals have too."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import FunctionType

from stepwell.fingerprint.generators import project_modules
from stepwell.fingerprint.values import buffers
from stepwell.fingerprint.values.holdings import SAMPLE, Holdings, marks_of, may_hold
from stepwell.fingerprint.values.names import portable_name
from stepwell.model.graph import Node
from stepwell.model.sharing import GLOBAL, INHERITED, RESULT, Origin, common_marks

_LATEST_HOLDERS = 2
_LATEST_VIEWS = 4


class Origins:
    """Fills in each node's `origins` while a body is traced."""

    def __init__(self) -> None:
        # By id. Each object is held, since its id could otherwise be used again.
        self._objects: dict[int, object] = {}
        # By id, the first and the latest arguments that hold it, and whether it is all of each.
        self._holders: dict[int, tuple[tuple[str, bool], ...]] = {}
        # By the owner of their memory, the ids of the first and the latest arrays and tensors.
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
        """Each new view, such as a slice or a tensor of a `state_dict`, with an earlier one."""
        for view in (each for each in held.buffers if id(each) not in self._objects):
            keys = self._views.get(buffers.owner_of(view), ())
            known = [self._objects[key] for key in keys if key in self._objects]
            yield from ((view, other) for other in buffers.overlapping(known, [view]) if known)

    def _release(self) -> None:
        """Let go of what the body has dropped, so that a loop over large values fits in memory."""
        for key in (key for added in self._recent for key in added if key in self._objects):
            if sys.getrefcount(self._objects[key]) <= 2:  # here, and as the argument
                del self._objects[key], self._holders[key]
