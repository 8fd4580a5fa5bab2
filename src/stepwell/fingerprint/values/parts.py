"""The terms in which an object is taken apart for the walk."""

from collections.abc import Callable, Collection
from typing import Any

from blake3 import blake3

from stepwell.fingerprint.values.names import origin, portable_name
from stepwell.fingerprint.values.text import SCALARS, Text

_CELLS_PER_BATCH = 1 << 14


class Parts(tuple[object, ...]):
    """Pieces of an object. Unlike a tuple's items, they have no place that a user would know."""

    __slots__ = ()


class Named(tuple[object, ...]):
    """The pieces of an object of which there is only one, so that sharing it says nothing."""

    __slots__ = ()


class Attributes(dict[Any, object]):
    """An object's attributes. Unlike a dict, it has no identity of its own."""

    __slots__ = ()


class Refusal(Exception):
    """An object can't be taken apart. The walk adds where it is."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint)
        self.cause = cause
        self.hint = hint


class Survey:
    """The settings of one digest, and what has been met so far."""

    def __init__(self, root: str, secrets: Collection[str], stored: bool) -> None:
        self.stored = stored
        self.text = Text(root, secrets)
        self.definitions: dict[int, object] = {}
        self.modules: set[str] = set()

    def note(self, module: str, definition: object = None) -> None:
        if module and origin(module) != "python":
            self.modules.add(portable_name(module).partition(".")[0])
            if definition is not None:
                self.definitions[id(definition)] = definition

    def cells(self, count: int, batch: Callable[[int, int], list[object]]) -> Parts:
        """A long column of Python objects, made a batch at a time to bound the memory used."""
        batches: list[object] = []
        for start in range(0, count, _CELLS_PER_BATCH):
            cells = batch(start, min(start + _CELLS_PER_BATCH, count))
            if SCALARS.issuperset(map(type, cells)):
                batches.append(blake3(self.text.encode(cells)).digest())
            else:
                batches.append(Parts(cells))
        return Parts(batches)


Splitter = Callable[[Any, Survey], tuple[object, ...]]
