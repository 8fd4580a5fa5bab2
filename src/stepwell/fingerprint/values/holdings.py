"""The changeable objects that a value holds: which ones two values share, and which have changed.

All of this goes by identity, so it only holds within one process.
"""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from itertools import chain, compress, islice
from operator import is_, not_
from pathlib import PurePath
from random import Random
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, cast
from zlib import crc32

from stepwell.fingerprint.values.buffers import is_buffer, overlapping
from stepwell.fingerprint.values.digest import digest_or_empty
from stepwell.fingerprint.values.introspection import MISSING, global_generator, nature
from stepwell.fingerprint.values.names import SCALARS, is_importable, module_of, origin, per_class
from stepwell.fingerprint.values.splitters import own_attributes
from stepwell.libraries import adapter_for, traits_of
from stepwell.model.sharing import EMPTY

# A sample takes so many members of each container, and at most so many objects.
_SAMPLED_MEMBERS = 128
SAMPLE = 50_000
_MOST_MARKS = 100
_MARKED_KEYS = 8
_CONSTANTS = (ModuleType, type, Enum, PurePath, BuiltinFunctionType)
_SEQUENCES = (list, set, deque, tuple, frozenset)

_State = tuple[object, ...]


class _Role(Enum):
    """How the instances of a class can change, which decides how they are watched."""

    CONSTANT = auto()  # Neither it nor anything in it is a step's to change.
    FROZEN = auto()  # It can't change, but what it holds can.
    HOLDER = auto()  # It changes when it comes to hold other objects.
    BUFFER = auto()  # It is an array or a table, whose elements are no objects.
    ITERATOR = auto()  # It changes as it is used up.
    GENERATOR = auto()  # Each task has its own stream, so drawing from it is no change.


@per_class
def _role(kind: type) -> _Role:
    package, traits = module_of(kind).partition(".")[0], traits_of(kind)
    if traits.buffer:
        return _Role.BUFFER
    if issubclass(kind, Random) or traits.generator or traits.holds_generator:
        return _Role.GENERATOR
    is_constant = package in ("stepwell", "logging", "typing", "re")
    is_constant |= adapter_for(package).has_constant_objects
    if is_constant or issubclass(kind, _CONSTANTS) or nature(kind) or hasattr(kind, "cache_info"):
        return _Role.CONSTANT
    if kind is FunctionType or issubclass(kind, tuple | frozenset):
        return _Role.FROZEN
    if kind.__dictoffset__ or kind.__hash__ is None or hasattr(kind, "__slots__"):
        is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        # Of Python's own classes, those that hash by value can't change.
        is_frozen |= origin(package) == "python" and kind.__hash__ not in (None, object.__hash__)
        return _Role.FROZEN if is_frozen or issubclass(kind, tuple(SCALARS)) else _Role.HOLDER
    return _Role.ITERATOR if hasattr(kind, "__next__") else _Role.FROZEN


def may_hold(value: object) -> bool:
    """Tell quickly whether a value needs a search, which most plain values don't."""
    return type(value) not in SCALARS and _role(type(value)) is not _Role.CONSTANT


def _members(value: Any) -> _State:
    try:
        return _inner_objects(value)
    except Exception:  # A proxy's own code may run here.
        return ()


def _inner_objects(value: Any) -> _State:
    kind = type(value)
    if kind is FunctionType:
        # A function with a name is found again by that, and any other is copied with its cells.
        return () if is_importable(value) else (value.__closure__, value.__defaults__)
    inner: Iterable[object] = ()
    if issubclass(kind, dict):
        inner = (*dict.keys(value), *dict.values(value))
    elif base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
        inner = base.__iter__(value)
    elif kind is bytearray or module_of(kind) == "array":
        inner = (crc32(value),)
    elif not kind.__dictoffset__ or module_of(kind) == "functools":
        return tuple(each for each in gc.get_referents(value) if each is not kind)
    attributes = own_attributes(value)
    if origin(module_of(kind)) != "project" and _is_client(attributes.values()):
        return ()
    return (*inner, *attributes, *attributes.values())


def _is_client(attributes: Iterable[object]) -> bool:
    """Tell whether they include a lock or a connection, beside which the rest is bookkeeping."""
    return any(nature(kind) not in (None, "logger") for kind in set(map(type, attributes)))


def _sample(value: Any) -> _State:
    stride = len(value) // _SAMPLED_MEMBERS + 1
    if type(value) is dict:
        return len(value), *chain.from_iterable(islice(value.items(), 0, None, stride))
    members = islice(value, 0, None, stride) if type(value) in (set, frozenset) else value[::stride]
    return len(value), *members


def _contents(kind: type, group: list[Any], sampled: bool) -> list[_State]:
    """Return the members of each of some objects of one class."""
    if kind not in (dict, list, tuple, set, frozenset):
        return list(map(_members, group))
    if sampled:
        return list(map(_sample, group))
    return [(*each, *each.values()) for each in group] if kind is dict else list(map(tuple, group))


def _state(value: object, sampled: bool) -> _State:
    with suppress(Exception):  # A subclass's own code may fail.
        if buffer := traits_of(type(value)).buffer:
            return buffer.state(value, sampled, digest_or_empty)
        return (digest_or_empty(value),)
    return ()


def are_same(before: Sequence[object], after: Sequence[object]) -> bool:
    if len(before) != len(after):
        return False
    return all(map(is_, before, after)) or all(
        old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)
        for old, new in zip(before, after, strict=True)
    )


def _objects_in(members: list[object]) -> Iterator[object]:
    return compress(members, map(not_, map(SCALARS.__contains__, map(type, members))))


class Holdings:
    """The changeable objects that a value is made of, for telling what steps share and change.

    A `limit` makes it a sample, which may miss a small part of a large value. `watched` also keeps
    each object's state, for `changed`.
    """

    def __init__(self, value: object, limit: int | None = None, *, watched: bool = False) -> None:
        self.value = value
        self.objects: dict[int, Any] = {}  # They are kept by id, outermost first.
        self.buffers: list[Any] = []
        self._sampled = limit is not None
        # Each entry has objects of one class, how to read their states, and their first states.
        self._states: list[tuple[list[Any], Callable[[list[Any]], Any], list[Any]]] = []
        self._shapes: dict[int, str] = {}
        seen: dict[int, object] = {}
        level = [value]
        while level and not (limit and len(seen) > limit):
            groups: dict[type, list[Any]] = defaultdict(list)
            for each in islice(_objects_in(level), limit):
                if id(each) not in seen:
                    seen[id(each)] = each
                    groups[type(each)].append(each)
            level = []
            for kind, group in groups.items():
                level += chain.from_iterable(self._take(kind, group, watched))

    def _take(self, kind: type, group: list[Any], watched: bool) -> list[_State]:
        role, sampled = _role(kind), self._sampled
        if role is _Role.CONSTANT:
            return []
        if role is _Role.GENERATOR:
            self.objects.update((id(each), each) for each in group if not global_generator(each))
            return []
        if role is not _Role.FROZEN:
            self.objects.update(zip(map(id, group), group, strict=True))
        if role in (_Role.BUFFER, _Role.ITERATOR):
            self.buffers += group if role is _Role.BUFFER else ()
            if watched:
                self._shapes.update((id(each), _mark(each)) for each in group)
                self._watch(group, lambda them: [_state(each, sampled) for each in them])
            return []
        if watched and role is _Role.HOLDER:
            return self._watch(group, lambda them: _contents(kind, them, sampled))
        return _contents(kind, group, sampled)

    def _watch(self, group: list[Any], read: Callable[[list[Any]], Any]) -> list[Any]:
        states: list[Any] = read(group)
        self._states.append((group, read, states))
        return states

    def shared_with(self, other: "Holdings") -> list[Any]:
        """Return its objects that the other holds too, or whose memory the other has a view of."""
        common = self.objects.keys() & other.objects.keys()
        if self.buffers and other.buffers:
            common.update(map(id, overlapping(self.buffers, other.buffers)))
        return [each for key, each in self.objects.items() if key in common] if common else []

    def changed(self) -> tuple[list[str], bool]:
        """Return the changed objects' first marks, and whether caches and modes explain all."""
        marks: dict[str, None] = {}
        changes = list(islice(self._changes(), _MOST_MARKS * 20))
        for value, old, _ in changes:
            marks[self._shapes.get(id(value)) or self._earlier_mark(value, old)] = None
        private = self._private() if changes else set()
        is_filled = all(
            (id(value) in private and len(new) >= len(old) and not is_buffer(type(value)))
            or _set_only(value, old, new, _is_incidental)
            for value, old, new in changes
        )
        return list(islice(marks, _MOST_MARKS)), is_filled

    def _changes(self) -> Iterator[tuple[object, _State, _State]]:
        for group, read, before in self._states:
            after = read(group)
            is_same = list(map(len, before)) == list(map(len, after)) and all(
                map(is_, chain.from_iterable(before), chain.from_iterable(after))
            )
            for each, old, new in () if is_same else zip(group, before, after, strict=True):
                if not (are_same(old, new) or _set_only(each, old, new, _is_cached_property)):
                    yield each, old, new

    def _private(self) -> set[int]:
        """Return the ids of the dicts and sets that objects keep to themselves."""
        private = set()
        for owner in self.objects.values():
            with suppress(Exception):  # A proxy's own code may run here.
                members = getattr(owner, "__dict__", {}).items()
                tables = (each for each in members if issubclass(type(each[1]), dict | set))
                private |= {id(t) for name, t in tables if _is_private(type(owner), str(name))}
        return private

    def _earlier_mark(self, value: object, state: _State) -> str:
        kind = type(value)
        if kind in (dict, list, set) and self._sampled:
            return _container_mark(kind, cast(int, state[0]), state[1::2])
        if not issubclass(kind, dict | list | set):
            return _mark(value)
        size = (len(state) - 2 * len(own_attributes(value))) // (1 + issubclass(kind, dict))
        return _container_mark(kind, size, state[:size])


def _is_private(kind: type, name: str) -> bool:
    return name.startswith("_") or "cache" in name.lower() or _is_cached_property(kind, name)


def _is_cached_property(kind: type, name: str, old: object = None) -> bool:
    return old is None and isinstance(getattr(kind, name, None), cached_property)


def _is_incidental(kind: type, name: str, old: object) -> bool:
    return (old is None and _is_private(kind, name)) or name in traits_of(kind).modes


def _set_only(value: object, old: _State, new: _State, test: Callable[..., bool]) -> bool:
    """Tell whether each attribute that was set passes the test, given its name and old value."""
    kind = type(value)
    is_plain = kind.__dictoffset__ and not issubclass(kind, (dict, *_SEQUENCES))
    if not is_plain or _role(kind) is not _Role.HOLDER or len(old) % 2 or len(new) % 2:
        return False
    before, after = (
        dict(zip(state[: len(state) // 2], state[len(state) // 2 :], strict=True))
        for state in (old, new)
    )
    return before.keys() <= after.keys() and all(
        before.get(name, MISSING) is member or test(kind, str(name), before.get(name))
        for name, member in after.items()
    )


def _container_mark(kind: type, size: int, keys: Iterable[object]) -> str:
    if not size:
        return kind.__name__ + EMPTY
    named = islice(keys, _MARKED_KEYS if issubclass(kind, dict) and size < _SAMPLED_MEMBERS else 0)
    texts = ascii([key for key in named if type(key) is str])
    return f"{kind.__name__} {size} {crc32(texts.encode()):x}"


def _mark(value: Any) -> str:
    kind = type(value)
    if base := next((each for each in (dict, list, set) if issubclass(kind, each)), None):
        return _container_mark(kind, base.__len__(value), base.__iter__(value))
    return f"{kind.__name__} {_shape(value)}" if is_buffer(kind) else kind.__name__


def marks_of(objects: Iterable[object]) -> list[str]:
    """Describe the first of these objects, so that a process with copies can recognise them."""
    marks = dict.fromkeys(map(_mark, islice(objects, _MOST_MARKS * 20)))
    return list(islice(marks, _MOST_MARKS))


def _shape(value: Any) -> str:
    try:
        return "x".join(map(str, value.shape))
    except RuntimeError:  # A lazy layer's parameter has none yet.
        return ""
