"""Which lists, tuples and dicts are stored part by part.

Each part then keeps an open format and a digest of its own, and `train, test = split(...)` loads
nothing. But parts come back as separate copies, so those that share an object stay together.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from stepwell.fingerprint.code.kinds import held_objects
from stepwell.fingerprint.values.names import module_of

MAX_PARTS = 64
_MAX_DEPTH = 3
_MOST_SEARCHED = 5_000
_SCALARS = (str, bytes, int, float, bool, type(None))
_CONSTANTS = (ModuleType, type, FunctionType, Enum)
# What tables share among themselves, such as an index, is an economy that no step relies on.
_TABLES = ("numpy", "pandas", "polars", "pyarrow", "scipy")

IsExternal = Callable[[object], bool]


def members(value: Any) -> Iterable[object]:
    return value.values() if type(value) is dict else value


def can_split(value: Any, depth: int, is_external: IsExternal, *, wiring: bool) -> bool:
    """With `wiring`, size is no bar to a container that holds files or results of steps."""
    if not _is_container(value, depth):
        return False
    if len(value) > MAX_PARTS and not (wiring and _holds_external(value, depth, is_external)):
        return False
    seen: set[int] = set()
    for member in members(value) if len(value) > 1 else ():
        own = {id(each) for each in _changeable_in(member, depth + 1, is_external)}
        if not seen.isdisjoint(own):
            return False
        seen |= own
    return True


def _is_container(value: Any, depth: int) -> bool:
    if type(value) is dict:
        return depth < _MAX_DEPTH and all(type(key) is str and key.isprintable() for key in value)
    return depth < _MAX_DEPTH and type(value) in (list, tuple)


def _holds_external(value: object, depth: int, is_external: IsExternal) -> bool:
    if not _is_container(value, depth):
        return type(value) not in _SCALARS and is_external(value)
    return any(_holds_external(each, depth + 1, is_external) for each in members(value))


def _changeable_in(value: Any, depth: int, is_external: IsExternal) -> Iterator[object]:
    if type(value) in _SCALARS or is_external(value):
        return
    if _is_container(value, depth) and len(value) <= MAX_PARTS:
        yield from () if type(value) is tuple else (value,)
        for member in members(value):
            yield from _changeable_in(member, depth + 1, is_external)
    else:
        held = held_objects(value, _MOST_SEARCHED, closed=_is_closed)
        yield from (each for each in held if _is_changeable(each))


def _is_closed(value: object) -> bool:
    if isinstance(value, Enum | PurePath):
        return True
    return module_of(type(value)).startswith((*_TABLES, "stepwell"))


def _is_changeable(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, _CONSTANTS) or module_of(kind).startswith(("stepwell", "logging")):
        return False
    compares_by_value = kind.__hash__ not in (None, object.__hash__)
    if compares_by_value:
        return hasattr(kind, "requires_grad")  # a tensor, which hashes by identity in its own way
    return kind.__hash__ is None or bool(kind.__dictoffset__)
