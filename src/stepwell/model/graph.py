"""A traced pipeline."""

from typing import Literal

from msgspec import Struct, field

from stepwell.model.options import Options
from stepwell.model.sharing import Origin, Sharing
from stepwell.model.values import REFERENCE, Value

NodeKind = Literal["step", "map", "files", "dynamic"]


class Callee(Struct, frozen=True):
    """How a worker finds a function, and the state that the process had when it was called."""

    serial: int = -1  # its place among those that are defined
    pickled: bytes = b""  # or else the function itself
    state: int = -1  # its place among the states that the pipeline's body went through
    changes: tuple[bytes, ...] = ()  # what the bodies of dynamic pipelines changed after that
    carried: bytes = b""  # all of that state, for a process that inherited nothing


def references(value: Value) -> list[str]:
    return [part.location for part in value.walk() if part.codec == REFERENCE]


class Node(Struct):
    id: str
    kind: NodeKind
    options: Options
    arguments: dict[str, Value]  # a map's items are the first
    where: str
    callee: Callee = Callee()
    after: list[str] = []
    on_exit: bool = False
    sharing: Sharing = field(default_factory=Sharing)
    origins: dict[str, list[Origin]] = {}  # by argument, who else has objects that the body made
    watched: list[str] = []  # the arguments and globals in which a change would matter to others

    @property
    def name(self) -> str:
        return self.options.name

    @property
    def is_step(self) -> bool:
        """Listings and dynamic pipelines are wiring: they are reported only when they fail."""
        return self.kind in ("step", "map")

    def needs(self) -> list[str]:
        used = [node for value in self.arguments.values() for node in references(value)]
        return list(dict.fromkeys([*used, *self.after]))


class Graph(Struct):
    nodes: list[Node]  # each after those that it needs
    result: Value
    used_generators: list[str] = []  # by the body of a dynamic pipeline
    left: bytes = b""  # what that body has changed by its end
    origins: list[Origin] = []  # who else has the objects that the body made and returned
