"""The plain data that a library's setter keeps in its module, as in `mlflow.set_tracking_uri(uri)`.

A setter takes an argument and returns nothing, unlike a function that fills a cache.
"""

import dis
import sys
from copy import deepcopy
from functools import cache
from importlib import import_module
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from stepwell.fingerprint.settings import LIBRARIES
from stepwell.fingerprint.state.imports import is_project_module
from stepwell.fingerprint.state.objects import SCALARS, Edit, Mark, apply_edits
from stepwell.fingerprint.values.names import origin

_TABLES = (dict, list, set)
_MOST_ENTRIES = 200
_FILLING = frozenset({"update", "append", "add", "extend", "setdefault"})
_VARIADIC = 0x4 | 0x8  # the flags of code that takes *args or **kwargs


class Setter(NamedTuple):
    module: str
    names: frozenset[str]  # of the globals that it may change


def setter_of(value: object) -> Setter | None:
    while type(value) is FunctionType and "__wrapped__" in vars(value):
        value = vars(value)["__wrapped__"]
    if type(value) is not FunctionType:
        return None
    module = str(value.__globals__.get("__name__"))
    has_adapter = module.partition(".")[0] in LIBRARIES
    if has_adapter or origin(module) != "library" or is_project_module(module):
        return None
    assigned, filled = _changes(value.__code__)
    tables = (name for name in filled if type(value.__globals__.get(name)) in _TABLES)
    names = assigned.union(tables)
    return Setter(module, names) if names and module in sys.modules else None


@cache
def _changes(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that a setter assigns to, and those that it may fill."""
    instructions = list(dis.get_instructions(code))
    returns_nothing = all(
        (one.opname, one.argval) == ("LOAD_CONST", None)
        if each.opname == "RETURN_VALUE"
        else each.argval is None
        for one, each in pairwise(instructions)
        if each.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
    takes_any = code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARIADIC
    if not (returns_nothing and takes_any):
        return frozenset(), frozenset()
    by_operation: dict[str, set[str]] = {}
    for each in instructions:
        by_operation.setdefault(each.opname, set()).add(str(each.argval))
    fills = "STORE_SUBSCR" in by_operation or not _FILLING.isdisjoint(code.co_names)
    filled = by_operation.get("LOAD_GLOBAL", ()) if fills else ()
    return frozenset(by_operation.get("STORE_GLOBAL", ())), frozenset(filled)


def read_setters(setters: list[Setter]) -> dict[str, Any]:
    """A setter that also keeps anything but plain data is left out, as half would be no use."""
    found: dict[str, Any] = {}
    for module, names in setters:
        namespace = vars(sys.modules[module])
        values = {f"{module}:{name}": namespace.get(name) for name in names}
        if all(map(is_plain, values.values())):
            found |= deepcopy(values)
    return found


def write_setters(values: dict[str, Any]) -> None:
    for name, value in values.items():
        home, _, key = name.partition(":")
        module = import_module(home)
        own = vars(module).get(key)
        # Other modules of the library may hold the same table.
        is_table = type(own) is type(value) and type(own) in _TABLES
        apply_edits([Edit(own, Mark.WHOLE, value) if is_table else Edit(module, key, value)])


def is_plain(value: Any, depth: int = 4) -> bool:
    if type(value) not in (*_TABLES, tuple):
        return type(value) in SCALARS
    members = [*value, *value.values()] if type(value) is dict else value
    is_small = depth > 0 and len(value) <= _MOST_ENTRIES
    return is_small and all(is_plain(each, depth - 1) for each in members)
