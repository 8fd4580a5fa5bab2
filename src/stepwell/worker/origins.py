"""Which of the objects that a pipeline's body passes to a call other calls or globals have too."""

import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from types import FunctionType

from stepwell.fingerprint.generators import project_modules
from stepwell.fingerprint.values.holdings import SAMPLE, Holdings, marks_of, may_hold
from stepwell.fingerprint.values.names import portable_name
from stepwell.model.effects import GLOBAL, Origin, common_marks
from stepwell.model.graph import Node


class Origins:
    """Fills in each node's `origins` while a body is traced."""

    def __init__(self) -> None:
        # By id. Each object is held, since its id could otherwise be used again.
        self._objects: dict[int, object] = {}
        self._holders: dict[int, tuple[str, bool]] = {}  # the first argument, and if it is all that
        self._recent: deque[list[int]] = deque(maxlen=2)
        self._nodes: list[Node] = []

    def add(self, node: Node, arguments: Mapping[str, object]) -> None:
        self._release()
        added: list[int] = []
        for name, argument in arguments.items():
            if may_hold(argument) and (held := Holdings(argument, SAMPLE)).objects:
                own = f"{node.id} {name}"
                node.origins[name] = [Origin(own), *self._earlier(held)]
                for key in (key for key in held.objects if key not in self._objects):
                    self._objects[key] = held.objects[key]
                    self._holders[key] = own, key == id(argument)
                    added.append(key)
        self._recent.append(added)
        self._nodes += [node] if node.origins else []

    def close(self) -> None:
        """Add the globals that hold objects of the arguments."""
        in_globals: dict[str, list[Origin]] = defaultdict(list)
        for module, loaded in project_modules().items() if self._objects else ():
            for name, value in list(vars(loaded).items()):
                if may_hold(value) and type(value) is not FunctionType and name[:2] != "__":
                    subject = f"{GLOBAL}{portable_name(module)}.{name}"
                    for found in self._earlier(Holdings(value, SAMPLE)):
                        in_globals[found.name].append(Origin(subject, found.marks, found.is_whole))
        for origins in (each for node in self._nodes for each in node.origins.values()):
            origins += [
                Origin(other.name, marks, own.is_whole and other.is_whole)
                for own in origins
                for other in in_globals.get(own.name, ())
                if (marks := common_marks(own.marks, other.marks)) != []
            ]
        self._objects.clear()

    def _earlier(self, held: Holdings) -> list[Origin]:
        shared: dict[str, list[object]] = defaultdict(list)
        for key in (key for key in held.objects if key in self._objects):
            shared[self._holders[key][0]].append(held.objects[key])
        return [
            Origin(name)
            if self._holders.get(id(held.value)) == (name, True)
            else Origin(name, marks_of(objects), is_whole=False)
            for name, objects in shared.items()
        ]

    def _release(self) -> None:
        """Let go of what the body has dropped, so that a loop over large values fits in memory."""
        for key in (key for added in self._recent for key in added if key in self._objects):
            if sys.getrefcount(self._objects[key]) <= 2:  # here, and as the argument
                del self._objects[key], self._holders[key]
