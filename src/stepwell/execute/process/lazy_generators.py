"""Catching a shared generator that a step makes on first use, before anything draws from it.

A script makes it once, and each step goes on where the last one stopped. Here every task would
make it anew from the same seed. Only a program that has such a function is traced.
"""

import dis
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from stepwell.authoring.definitions import Definition
from stepwell.fingerprint import generators as g

# By function, the lines that keep a generator. None if a cache keeps what the function returns.
Makers = dict[CodeType, frozenset[int] | None]

# A function that has kept no generator after so many chances is left alone.
_MOST_MISSES = 20
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def makers_in(modules: Iterable[ModuleType]) -> Makers:
    found: Makers = {}
    for function, is_cached in (each for module in modules for each in _functions(module)):
        code = function.__code__
        if g.CONSTRUCTORS.isdisjoint(code.co_names):
            continue
        if is_cached:
            found[code] = None
        elif lines := frozenset(_filling_lines(code)):
            found[code] = lines
    return found


@cache
def process_makers() -> Makers:
    return makers_in(g.project_modules().values())


def _functions(module: ModuleType) -> Iterator[tuple[FunctionType, bool]]:
    """The module's functions and methods, and whether a cache keeps the results of each."""
    members = list(vars(module).values())
    for kind in [each for each in members if issubclass(type(each), type)]:
        if vars(kind).get("__module__") == module.__name__:
            members += vars(kind).values()
    for member in members:
        kind = type(member)
        if kind is property or kind is cached_property:
            members.append(member.fget if kind is property else member.func)
        elif kind in (staticmethod, classmethod) or issubclass(kind, Definition):
            members.append(member.__wrapped__)
        elif kind is type(process_makers) and type(member.__wrapped__) is FunctionType:
            yield member.__wrapped__, True
        elif kind is FunctionType:
            yield member, False


def _filling_lines(code: CodeType) -> Iterator[int]:
    """The lines that fill in a name or a table after a test of it, as `if RNG is None:` does."""
    instructions = list(dis.get_instructions(code))
    loaded: dict[object, set[object]] = {}  # by line
    tested_until: dict[object, int] = {}  # by name, the end of the branch
    for position, each in enumerate(instructions):
        line = each.positions and each.positions.lineno
        if each.opname in _LOADS and isinstance(each.argval, str):
            loaded.setdefault(line, set()).add(each.argval)
        elif "JUMP" in each.opname:
            tested_until |= dict.fromkeys(loaded.get(line, ()), each.argval)
        elif line and each.opname in (*_STORES, "STORE_SUBSCR"):
            target = each if each.opname in _STORES else instructions[position - 2]
            if isinstance(target.argval, str) and each.offset < tested_until.get(target.argval, 0):
                yield line


class LazyGenerators:
    """Hands each generator that a maker keeps to `share`, which says whether any was new."""

    def __init__(self, share: Callable[[list[g.Generator]], bool]) -> None:
        self._share = share
        self._makers: Makers = {}
        self._misses: Counter[CodeType] = Counter()

    def watch(self, makers: Makers) -> None:
        self._makers |= makers
        if self._makers and sys.gettrace() is None:
            sys.settrace(self._on_call)

    def stop(self) -> None:
        self._makers.clear()
        self._misses.clear()
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        if frame.f_code not in self._makers:
            return None
        code, lines = frame.f_code, self._makers[frame.f_code]
        before: dict[int, g.Generator] | None = None  # while a line that keeps one is running

        def follow(frame: FrameType, event: str, value: object) -> Any:
            nonlocal before
            if lines is None and event == "return":
                self._offer(code, g.generators_in([value]))
            elif before is not None:
                self._offer(code, [each for key, each in _held().items() if key not in before])
            is_filling = lines and frame.f_lineno in lines and event == "line"
            before = _held() if is_filling and code in self._makers else None
            return follow

        return follow

    def _offer(self, maker: CodeType, generators: list[g.Generator]) -> None:
        self._misses[maker] += not self._share(generators)
        if self._misses[maker] >= _MOST_MISSES:
            self._makers.pop(maker, None)
            if not self._makers:
                self.stop()


def _held() -> dict[int, g.Generator]:
    return {id(each.source): each for each in g.generators_of(g.project_modules())}
