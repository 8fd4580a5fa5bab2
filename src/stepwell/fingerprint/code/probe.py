"""Tells whether a task has changed state that the next task in its process would see."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from stepwell.fingerprint.code.objects import without_step
from stepwell.fingerprint.state.objects import CACHE, cache_contents, is_python_class
from stepwell.fingerprint.values.digest import digest_value
from stepwell.fingerprint.values.introspection import nature
from stepwell.fingerprint.values.names import SCALARS, module_of
from stepwell.libraries import adapter_for, traits_of

Getter = Callable[[], object]

# Beyond these sizes, a new process for each item is cheaper than looking again after each.
_MOST_OBJECTS = 20_000
_MOST_BYTES = 8 << 20
_CONTAINERS = (list, tuple, set, frozenset, dict)
_CODE = (ModuleType, type, FunctionType, Enum)
# Their objects are constants, though they may fill caches of their own.
_CONSTANT_PACKAGES = ("pathlib", "re", "datetime", "decimal", "typing", "stepwell", "os")


class _TooLarge(Exception):
    """There is so much state that a new process is cheaper than comparing it."""


class MutationProbe:
    """Calling a probe tells whether the state behind its getters has changed since it was made.

    With None for the getters, or state that it can't look at, it always answers yes.
    """

    def __init__(
        self, getters: Sequence[Getter] | None, patience: float = 0, emptied: Sequence[object] = ()
    ) -> None:
        """With `patience`, it looks at state of any size if that takes less than so many seconds.

        It doesn't look into the caches that are `emptied` between tasks.
        """
        self._getters, self._emptied = getters or (), set(map(id, emptied))
        began = time.perf_counter()
        self._before = None if getters is None else self._look(patience)
        self.seconds = time.perf_counter() - began  # Each call takes about this long.
        self._patience = 4 * patience
        constants = (each.value for each in self._before or () if type(each) is _Identity)
        self._caches: list[Any] = [each for each in constants if type(each) is CACHE]
        self._misses = 0
        self.new_misses()

    def __call__(self) -> bool:
        return self._before is None or self._look(self._patience) != self._before

    def new_misses(self) -> int:
        """Count the entries that the caches of `functools` have gained since the last count."""
        before, self._misses = self._misses, sum(each.cache_info().misses for each in self._caches)
        return self._misses - before

    def _look(self, patience: float) -> list[object] | None:
        try:
            return _snapshot(self._getters, self._emptied, patience and time.monotonic() + patience)
        except Exception:  # It is too large or isn't data, or an object's own code has failed.
            return None


def _snapshot(getters: Sequence[Getter], emptied: set[int], deadline: float) -> list[object]:
    """List the content of all that can be reached, numbering each object when it is first met."""
    queue: list[Any] = [getter() for getter in getters]
    numbers: dict[int, int] = {}
    content: list[object] = []
    for value in queue:
        kind = type(value)
        if kind in SCALARS:
            content += kind, value if kind is not float else value.hex()
        elif id(value) in numbers:
            content.append(numbers[id(value)])
        else:
            numbers[id(value)] = len(numbers)
            is_emptied = id(value) in emptied
            own, inner = (_Identity(value), ()) if is_emptied else _look(value, bool(deadline))
            if time.monotonic() > deadline if deadline else len(queue) + len(inner) > _MOST_OBJECTS:
                raise _TooLarge
            content += kind, own, len(inner)
            queue += inner
    return content


def _look(value: Any, has_time: bool) -> tuple[object, Sequence[object]]:
    """Return an object's own state, and the objects that it holds."""
    kind: type = type(value)
    if kind in _CONTAINERS:
        if len(value) > _MOST_OBJECTS and not has_time:
            raise _TooLarge
        return None, [*value, *value.values()] if kind is dict else list(value)
    if kind is CACHE:
        return _Identity(value), _changeable_results(value)
    if _is_constant(kind) or without_step(value) is not value:
        return _Identity(value), ()
    if _is_transparent(kind):
        getattr(value, "__dict__", None)  # Python makes this dict when it is first asked for.
        return None, [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]
    if not has_time and max(getattr(value, "nbytes", 0), sys.getsizeof(value)) > _MOST_BYTES:
        raise _TooLarge
    return digest_value(value, root="/", substitute=_code_by_identity).digest, ()


def _changeable_results(cached: Any) -> list[object]:
    """A `functools.cache` hands the same object to each caller, who may change it."""
    if cached.cache_info().currsize > _MOST_OBJECTS:
        raise _TooLarge
    results = cache_contents(cached).results
    if SCALARS.issuperset(map(type, results)):
        return []
    return [each for each in results if not _is_frozen(each)]


def _is_frozen(value: Any) -> bool:
    kind: type = type(value)
    if isinstance(value, tuple | frozenset):
        return all(map(_is_frozen, value))
    # A context or a file argument belongs to the task that got it.
    is_ours = module_of(kind).startswith("stepwell.")
    return (_is_constant(kind) and not is_ours) or kind in SCALARS or kind is object


class _Identity:
    """This is equal only for one and the same object, whatever that object's `==` would do."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _code_by_identity(value: object) -> str | None:
    return str(id(value)) if issubclass(type(value), _CODE) else None


@cache
def _is_constant(kind: type) -> bool:
    if issubclass(kind, _CODE) or nature(kind) in ("logger", "lock"):
        return True
    package = module_of(kind).partition(".")[0]
    descriptor = hasattr(kind, "__get__") and package in ("builtins", "functools", "collections")
    return descriptor or package in _CONSTANT_PACKAGES or traits_of(kind).is_constant


@cache
def _is_transparent(kind: type) -> bool:
    """Tell whether the garbage collector sees all of an instance's state, as for Python classes."""
    if adapter_for(module_of(kind)).has_caching_objects:
        return False
    bases = (base for base in kind.__mro__ if base is not object and base not in _CONTAINERS)
    return all(is_python_class(base) and not nature(base) for base in bases)
