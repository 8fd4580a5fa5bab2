"""Tells which of the project's functions have ever run in this process, at no cost to them.

The interpreter leaves marks in code that has run, to decide what to specialise. They are private,
so a trial shows whether they can be trusted here. If not, every function counts as having run.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from stepwell.fingerprint.code.sources import imported_code, running_script
from stepwell.fingerprint.state.states import CallStates, Executed, Place
from stepwell.fingerprint.values.introspection import cells_of, nested_code
from stepwell.fingerprint.values.names import project_namespaces
from stepwell.libraries.interface import memory_at

_WARM_UP_OFFSET = 52  # Python 3.11 counts a code object's first calls in two bytes here.

_in_bodies: set[Place] = set()  # These functions first ran in a pipeline's body.


@contextmanager
def noting_executed(
    states: CallStates, body: Any, parameters: Mapping[str, object]
) -> Iterator[None]:
    """Enter it around a pipeline's body, to note what has run before it and in it."""
    before = functions_that_ran()
    yield
    code = getattr(inspect.unwrap(body), "__code__", None)
    place = code and (code.co_filename, code.co_firstlineno)
    # In a notebook, an earlier run has left its marks in the same functions.
    _in_bodies.update(functions_that_ran() - before, filter(None, [place]))
    states.executed = Executed(before - _in_bodies, frozenset(_in_bodies), place, parameters)


def functions_that_ran() -> frozenset[Place]:
    """List the functions of the project's loaded modules that have been called so far."""
    codes = {
        id(code): code
        for namespace in project_namespaces().values()
        for outer in _codes_in(namespace)
        for code in nested_code(outer)
        if code.co_name[0] != "<"
    }
    has_run = _is_marked if codes and _marks_can_be_trusted() else lambda _: True
    return frozenset((e.co_filename, e.co_firstlineno) for e in codes.values() if has_run(e))


def _is_marked(code: Any) -> bool:
    fresh = code.replace()
    if sys.version_info >= (3, 12):
        return bool(code._co_code_adaptive != fresh._co_code_adaptive)
    return memory_at(id(code) + _WARM_UP_OFFSET, 2) != memory_at(id(fresh) + _WARM_UP_OFFSET, 2)


@cache
def _marks_can_be_trusted() -> bool:
    trial = eval("lambda: int()")
    was_marked = _is_marked(trial.__code__)
    trial()
    return _is_marked(trial.__code__) and not was_marked


def _codes_in(namespace: dict[str, Any]) -> Iterator[CodeType]:
    """Yield a module's own code if that is still at hand, and else that of what it holds."""
    if code := imported_code(str(namespace.get("__file__"))):
        yield code
        return
    if frame := running_script(namespace):
        yield frame.f_code
    pending, seen = list(namespace.values()), set()
    for value in pending:
        kind = type(value)
        if id(value) in seen or kind in (str, int, float):
            continue
        seen.add(id(value))
        if kind is FunctionType:
            if value.__globals__ is namespace:
                yield value.__code__
            pending += (each for each in cells_of(value).values() if callable(each))
        elif issubclass(kind, type):
            is_own = vars(value).get("__module__") == namespace.get("__name__")
            pending += vars(value).values() if is_own else ()
        elif kind in (dict, list, tuple) and len(value) < 1000:
            pending += filter(callable, value.values() if kind is dict else value)
        elif kind in (staticmethod, classmethod) or str(kind.__module__).startswith("stepwell."):
            pending.append(getattr(value, "__wrapped__", None))
