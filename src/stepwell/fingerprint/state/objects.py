"""Live objects as a graph: what each one holds, and how to put that back.

Reading runs none of the objects' own code.
"""

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property, partial
from random import Random
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from stepwell.fingerprint.code.kinds import held_objects
from stepwell.fingerprint.state.caches import CACHE, entries_of, fill, is_own_cache
from stepwell.fingerprint.state.catalogs import is_catalog
from stepwell.fingerprint.state.imports import is_project_module
from stepwell.fingerprint.values.names import global_generator, module_of, origin, per_class
from stepwell.fingerprint.values.opaque import nature

SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_CONTAINERS = (dict, list, set, deque)
_HEAP_TYPE = 1 << 9
# A container with more objects than this is a data set, which is quicker to hash than to walk.
_MOST_MEMBERS = 2000
_CONSTANT_PACKAGES = ("pathlib", "datetime", "decimal", "fractions", "uuid", "re")
# What the wrappers of functions hold, by attribute.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

Content = dict[Any, Any] | list[Any]


class Mark(Enum):
    ABSENT = auto()  # as a value: there is no such entry
    WHOLE = auto()  # as a key: all of the content


class Sort(Enum):
    HOLDER = auto()  # its content is entries that Python can read and set
    FROZEN = auto()  # it leads to other objects, and always to the same ones
    LEAF = auto()  # data that only a digest can look into, such as an array
    CONSTANT = auto()  # data that never changes, such as a path
    OPAQUE = auto()  # no data, such as a connection or a library's function


class Edit(NamedTuple):
    """Gives one entry of a holder another value."""

    holder: Any
    key: Any
    value: Any

    @property
    def identity(self) -> tuple[int, object, int]:
        return id(self.holder), self.key, id(self.value)


def sort_of(value: Any) -> Sort:
    kind = type(value)
    if kind is FunctionType:
        is_own = is_project_module(str(value.__globals__.get("__name__")))
        return Sort.HOLDER if is_own else Sort.FROZEN
    if issubclass(kind, type):
        return Sort.HOLDER if is_project_module(module_of(value)) else Sort.OPAQUE
    if kind is CACHE and is_own_cache(value):
        return Sort.HOLDER
    sort = _sort_of_class(kind)
    if sort is Sort.LEAF and global_generator(value):
        return Sort.OPAQUE
    if issubclass(kind, (*_CONTAINERS, tuple)) and sort is not Sort.LEAF:
        base: Any = next(each for each in (*_CONTAINERS, tuple) if issubclass(kind, each))
        members = dict.values(value) if base is dict else base.__iter__(value)
        if base.__len__(value) > _MOST_MEMBERS and not SCALARS.issuperset(map(type, members)):
            return Sort.LEAF
    return sort


def is_client(value: object) -> bool:
    """Whether it is a library's object around a connection or a thread, and so no data."""
    return is_foreign(type(value)) and any(
        nature(type(each)) in ("connection", "queue", "executor", "thread or process")
        for each in held_objects(value, 500)
    )


@per_class
def is_foreign(kind: type) -> bool:
    return origin(module_of(kind)) == "library" and not is_project_module(module_of(kind))


@per_class
def _sort_of_class(kind: type) -> Sort:
    package = module_of(kind).partition(".")[0]
    if kind in (CellType, SimpleNamespace):
        return Sort.HOLDER
    if kind in _WRAPPERS or kind is CACHE or issubclass(kind, tuple):
        return Sort.FROZEN
    if package == "stepwell" or kind is BuiltinFunctionType:
        return Sort.FROZEN
    if is_catalog(kind):
        return Sort.LEAF
    if issubclass(kind, ModuleType | Enum) or nature(kind) or package in ("typing", "weakref"):
        return Sort.OPAQUE
    if package in _CONSTANT_PACKAGES or kind in (range, frozenset):
        return Sort.CONSTANT
    if package not in ("pandas", "polars") and all(map(_is_plain_class, kind.__mro__)):
        return Sort.HOLDER
    is_code = "__call__" in vars(kind) or "__get__" in vars(kind)
    return Sort.OPAQUE if is_code or package in ("_abc", "_frozen_importlib") else Sort.LEAF


def _is_plain_class(base: type) -> bool:
    """Whether all that it adds to an instance is in a container, in `__dict__` or in slots."""
    if base in (object, SimpleNamespace, *_CONTAINERS) or module_of(base) == "collections":
        return True
    is_compiled = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    return bool(base.__flags__ & _HEAP_TYPE) and not is_compiled


@per_class
def _slots(kind: type) -> dict[str, Any]:
    classes = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (each for base in classes for each in vars(base).items())
    return {name: each for name, each in members if type(each) is MemberDescriptorType}


def is_namespace(holder: object) -> bool:
    return issubclass(type(holder), ModuleType | type)


def has_room(holder: object) -> bool:
    """Whether it can have any content. Most instances keep all of theirs in `__dict__`."""
    kind = type(holder)
    roomy = (*_CONTAINERS, ModuleType, type, FunctionType, CellType, CACHE)
    return issubclass(kind, roomy) or bool(_slots(kind))


def table_of(holder: Any) -> dict[Any, Any] | None:
    """The dict in which a holder has its entries, if there is one."""
    if is_namespace(holder):
        table: dict[Any, Any] = vars(holder)
        return table if type(table) is dict else gc.get_referents(table)[0]  # a class has a proxy
    return holder if issubclass(type(holder), dict) else None


def content_of(holder: Any) -> Content:
    """A shallow copy of what a holder or a module has."""
    kind: Any = type(holder)
    if issubclass(kind, dict):
        return dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(holder))
    for base in (list, set, deque):
        if issubclass(kind, base):
            return list(base.__iter__(holder))
    if is_namespace(holder):
        # Python and libraries keep their own notes under names with double underscores.
        return {
            name: value
            for name, value in list(vars(holder).items())
            if name[:2] != "__" or type(value) is FunctionType
        }
    if kind is CACHE:
        return entries_of(holder)
    if kind is FunctionType:
        return {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
    slots = {"cell_contents": vars(CellType)["cell_contents"]} if kind is CellType else _slots(kind)
    found = {}
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(holder)
        except (AttributeError, ValueError):  # it is empty
            continue
    return found


def fixed_links(value: Any) -> dict[Any, Any]:
    """The objects that belong to it for good, apart from its content."""
    kind: Any = type(value)
    if issubclass(kind, tuple):
        return {"__class__": kind, **dict(enumerate(tuple.__iter__(value)))}
    if kind in _WRAPPERS:
        return {name: getattr(value, name) for name in _WRAPPERS[kind]}
    if kind is BuiltinFunctionType:  # such as a list's `append`
        owner = value.__self__
        is_data = type(owner) in _CONTAINERS or issubclass(type(owner), Random)
        return {"__self__": owner} if is_data and not global_generator(owner) else {}
    if issubclass(kind, type):
        return dict(enumerate(value.__bases__))
    if kind in (*_CONTAINERS, CellType, ModuleType):
        return {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {"__class__": kind}
    if kind is FunctionType and sort_of(value) is Sort.HOLDER:
        return {"__dict__": attributes, **dict(enumerate(value.__closure__ or ()))}
    if kind is FunctionType or _sort_of_class(kind) is Sort.FROZEN:
        return {name: attributes[name] for name in attributes.keys() & {"__wrapped__"}}
    return {"__dict__": attributes, "__class__": kind}


def labelled(content: Content) -> Iterator[tuple[Any, Any, Any]]:
    """Each entry's key, a label that finds it in another process, and its value."""
    if isinstance(content, list):
        return ((index, index, value) for index, value in enumerate(content))
    return (
        (key, key if type(key) in SCALARS else (index,), value)
        for index, (key, value) in enumerate(content.items())
    )


def members_of(content: Content) -> Iterable[Any]:
    return content.values() if isinstance(content, dict) else content


def is_same(one: object, other: object) -> bool:
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if kind is float:
        return repr(one) == repr(other)
    return (kind in SCALARS or kind is MethodType) and one == other


def edits_between(holder: object, old: Content, new: Content) -> list[Edit]:
    """The edits that turn one content of a holder into another."""
    same_keys = len(old) == len(new) and (isinstance(old, list) or list(old) == list(new))
    if same_keys and all(map(is_same, members_of(old), members_of(new))):
        return []
    if isinstance(old, dict) and isinstance(new, dict) and type(holder) is not CACHE:
        edits = [Edit(holder, key, Mark.ABSENT) for key in old if key not in new]
        edits += [
            Edit(holder, key, value)
            for key, value in new.items()
            if not is_same(old.get(key, Mark.ABSENT), value)
        ]
        keeps_order = [key for key in old | new if key in new] == list(new)
        if not isinstance(holder, dict) or (keeps_order and len(edits) < _MOST_MEMBERS):
            return edits
    return [Edit(holder, Mark.WHOLE, new)]


def apply_edits(edits: Iterable[Edit]) -> list[Edit]:
    """Make the edits, and return those that undo them."""
    before: dict[int, tuple[Any, Content]] = {}
    for holder, key, value in edits:
        if id(holder) not in before:
            before[id(holder)] = holder, content_of(holder)
        _put(holder, key, value)
    return [
        edit
        for holder, content in before.values()
        for edit in edits_between(holder, content_of(holder), content)
    ]


def _put(holder: Any, key: Any, value: Any) -> None:
    """It goes around the holder's own methods, as a frozen configuration would refuse."""
    bases: Any = (OrderedDict, *_CONTAINERS)
    base = next((each for each in bases if issubclass(type(holder), each)), None)
    if type(holder) is CACHE:
        fill(holder, value)
    elif base and key is Mark.WHOLE:
        base.clear(holder)
        if isinstance(value, Mapping):
            for each in value.items():
                base.__setitem__(holder, *each)
        else:
            (base.update if base is set else base.extend)(holder, value)
    elif base and value is not Mark.ABSENT:
        base.__setitem__(holder, key, value)
    elif base and base.__contains__(holder, key):
        base.__delitem__(holder, key)
    elif not base:
        owner: Any = type if issubclass(type(holder), type) else object
        if value is not Mark.ABSENT:
            owner.__setattr__(holder, key, value)
        elif key in content_of(holder):
            owner.__delattr__(holder, key)


def module_named(name: str) -> ModuleType:
    from importlib import import_module

    return sys.modules.get(name) or import_module(name)
