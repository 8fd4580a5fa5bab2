"""Lets the items of a map share a model that the first of them loads.

A loader is a function under `functools.cache`, or one that fills an empty global. What it gives is
kept with the reads that went into it, and those count again for each item that uses it.
"""

import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwell.authoring.data import Data
from stepwell.execute.process.contamination import HARMLESS_NOTES, ContaminationCheck
from stepwell.execute.process.randomness import SharedGenerators, fillings, functions_in
from stepwell.fingerprint.code.executed import place_of
from stepwell.fingerprint.code.probe import Getter
from stepwell.fingerprint.generators import objects_in, project_modules
from stepwell.fingerprint.state.states import Place
from stepwell.fingerprint.values.names import SCALARS, module_of
from stepwell.observe.hooks.journal import Event
from stepwell.observe.hooks.recorder import outside
from stepwell.observe.watch import StepObserver

if TYPE_CHECKING:
    from stepwell.execute.process.imports import ImportLog
    from stepwell.execute.process.scope import RunningTask

SLOW_SECONDS = 0.05  # A load of this length costs more than a fork for each item.
_MOST_KEPT = 8
_MOST_QUICK_LOADS = 8  # After so many loads that weren't worth keeping, a function is no loader.
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Load(NamedTuple):
    """This is what one call of a loader gave, and what it read."""

    value: object
    events: list[Event]
    notes: set[tuple[str, str]]


class _Loader:
    """This takes over the calls of one function, whoever holds it, by replacing its code."""

    def __init__(self, owner: "Loaders", function: FunctionType, cached: Any) -> None:
        self.cached = cached  # It is None for a function that fills a global.
        self.name = function.__qualname__
        self.gaps = [] if cached else [name for _, name in fillings(function.__code__)]
        self.loads: dict[Hashable, _Load] = {}
        self.quick_loads = 0
        self.original = copy = FunctionType(
            function.__code__, function.__globals__, None, None, function.__closure__
        )
        copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        self._owner, self._function = owner, function
        detour = _detour(len(function.__code__.co_freevars))
        constants = tuple((self,) if each == "loader" else each for each in detour.co_consts)
        self._detour = detour.replace(co_consts=constants)

    def switch(self, is_on: bool) -> None:
        self._function.__code__ = self._detour if is_on else self.original.__code__

    def filled(self, args: tuple[Any, ...]) -> int:
        """Count what its globals, or its class, hold in the places that it fills."""
        names = {**self.original.__globals__, **(vars(args[0]) if _is_class(args) else {})}
        found = (names.get(name) for name in self.gaps)
        return sum(len(each) if type(each) is dict else each is not None for each in found)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._owner.call(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)  # A pool's worker gets the function as it was.


class Loaders:
    """This watches the loaders that a map's step can reach, in one task process.

    `after_slow_load` is called in the middle of an item, when the process holds nothing else.
    `hides_reads` tells whether a step with some more libraries may keep a read where nothing looks.
    """

    def __init__(
        self,
        generators: SharedGenerators,
        after_slow_load: Callable[[], None],
        hides_reads: Callable[[Iterable[str]], bool],
    ) -> None:
        self.seconds = 0.0  # The slowest load took this long, whether or not it was kept.
        self.is_costly = False  # A slow load has been kept.
        self.check: ContaminationCheck | None = None
        self._generators, self._hides_reads = generators, hides_reads
        self._after_slow_load = after_slow_load
        self._loaders: list[_Loader] = []
        self._common: list[_Load] = []  # These have changed the process, and count for every item.
        self._kept: list[Getter] = []
        self._fixed: Collection[object] = ()
        self._scope: RunningTask | None = None  # It is None unless a call could be a load.
        self._thread = threading.get_ident(), os.getpid()
        self._is_loading = False
        self._switched: dict[tuple[str, str], object] = {}  # The latest load began with these.

    def find(self, places: Collection[Place]) -> list[CodeType]:
        """Find the loaders among the functions at these places, and return their code."""
        files = {file for file, _ in places}
        modules = (e for e in project_modules().values() if vars(e).get("__file__") in files)
        found = {function: cached for e in modules for function, cached in functions_in(e)}
        for function, cached in found.items():
            code = function.__code__
            if (
                place_of(code) in places
                and not code.co_flags & _LAZY
                and _may_load(function, cached)
            ):
                loader = _Loader(self, function, cached)
                self._loaders += [loader] if cached or loader.gaps else []
        return [each.original.__code__ for each in self._loaders]

    def attach(
        self, watch: StepObserver, check: ContaminationCheck | None, imports: "ImportLog"
    ) -> None:
        """Get ready for the first item. Without a check, nothing is kept."""
        self._watch, self.check, self._imports = watch, check, imports

    def begin(self, scope: "RunningTask") -> None:
        """Begin an item, once the observer has."""
        self._scope, self._thread = scope, (threading.get_ident(), os.getpid())
        for load in self._common:
            self._repeat(load)
        for loader in self._loaders:
            loader.switch(bool(loader.loads) or loader.quick_loads < _MOST_QUICK_LOADS)

    def note_fixed(self, arguments: Collection[object]) -> None:
        """Note the arguments that are the same for all items."""
        self._fixed = arguments

    def continue_in_copy(self) -> None:
        self._thread = threading.get_ident(), os.getpid()

    def end(self) -> None:
        """End an item. The caches are emptied, so that the next item's first call comes here."""
        self._scope, self._is_loading = None, False
        for loader in self._loaders:
            loader.switch(False)
        if caches := [each.cached for each in self._loaders if each.cached and each.loads]:
            assert self.check
            self.check.caches_grew |= self.check.state.new_misses() > 0
            for cached in caches:
                cached.cache_clear()
            self.check.state.new_misses()

    def call(self, loader: _Loader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stand in for a loader's function."""
        key = _key(args, kwargs)
        if self._scope and self.check and (load := loader.loads.get(key)):
            if not loader.cached:
                return loader.original(*args, **kwargs)
            self._repeat(load)
            self._own_miss()
            return load.value
        is_ours = self._scope and self._thread == (threading.get_ident(), os.getpid())
        is_plain = key is not None and (loader.cached or self._are_fixed(args, kwargs))
        loader.switch(False)  # A recursion would otherwise need a deeper stack.
        try:
            if is_ours and is_plain and not self._is_loading:
                with self._generators.apart(f"{loader.name} {_label(args, kwargs)}") as is_steady:
                    made = self._measure(loader, args, kwargs)
                return self._keep(*made, loader, key) if is_steady() else self._drop(made[0])
            loader.quick_loads += 1
            return loader.original(*args, **kwargs)
        finally:
            loader.switch(
                bool(self._scope and (loader.loads or loader.quick_loads < _MOST_QUICK_LOADS))
            )

    def load_arguments(self, load: Callable[[], dict[str, Any]], kept: dict[str, Any]) -> Any:
        """Decode the arguments that all items get, and put them into `kept` if that was slow."""
        began, importing = time.perf_counter(), self._imports.seconds
        mark = self._watch.mark()
        values = load()
        seconds = time.perf_counter() - began - (self._imports.seconds - importing)
        if seconds >= SLOW_SECONDS:
            self.seconds = max(self.seconds, seconds)
            if self.check and (events := self._watch.reads_since(mark)) is not None:
                kept |= values
                self._common.append(_Load(None, events, set()))
                self._accept(kept, seconds)
        return values

    def _measure(
        self, loader: _Loader, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Load, float | None, bool]:
        """Load, and say how long it took, or None if it can't be kept, and if it changed more."""
        check, scope = self.check, self._scope
        assert scope
        if loader.cached:
            self._own_miss()
        is_clean = bool(check and self._is_clean(check))
        mark, filled, began = self._watch.mark(), loader.filled(args), time.perf_counter()
        self._switched = check.interpreter.scoped() if check else {}
        self._is_loading = True
        try:
            with scope.listing_uses() as uses:
                value = loader.original(*args, **kwargs)
        finally:
            self._is_loading = False
        seconds = time.perf_counter() - began
        self.seconds = max(self.seconds, seconds if seconds >= SLOW_SECONDS else 0)
        events = self._watch.reads_since(mark) if is_clean else None
        load = _Load(value, events or [], uses)
        is_fill = loader.cached or (loader.filled(args) > filled and seconds >= SLOW_SECONDS)
        is_harmless = all(kind in HARMLESS_NOTES for kind, _ in uses)
        if (
            not (check and is_fill and is_harmless)
            or events is None
            or len(self._kept) >= _MOST_KEPT
        ):
            loader.quick_loads += 1
            return load, None, False
        has_side_effects = check.state.new_misses() > 0 or check.has_changed(mid_task=True)
        is_common = has_side_effects or check.is_blind or not loader.cached
        # A quick function that changes other things too may just as well be counting its calls.
        is_kept = seconds >= SLOW_SECONDS or not is_common
        return (
            load,
            seconds if is_kept else None,
            is_common or self._hides_reads(self._watch.libraries()),
        )

    def _keep(
        self, load: _Load, seconds: float | None, is_common: bool, loader: _Loader, key: Hashable
    ) -> object:
        value, kinds = load.value, set()
        if seconds is not None and type(value) not in SCALARS:
            held = objects_in([value])
            kinds = {module_of(each) for each in {id(type(e)): type(e) for e in held}.values()}
        # A context or a file argument belongs to the task that got it.
        if seconds is None or any(each.startswith("stepwell.authoring.") for each in kinds):
            return self._drop(load)
        if not (kinds or load.events or load.notes or is_common or seconds >= SLOW_SECONDS):
            loader.quick_loads += 1
            return value
        load.notes.update(self._generators.keep_loaded(held if kinds else []))
        loader.loads[key] = load
        self._common += [load] if is_common else []
        self._accept(value, seconds)
        return value

    def _drop(self, load: _Load) -> object:
        if self.check:
            self.check.caches_grew = True
        return load.value

    def _accept(self, value: object, seconds: float) -> None:
        """Make what has been loaded a part of the state that each item starts from."""
        assert self.check
        self._kept.append(lambda: value)
        self._watch.accept()
        self.check.interpreter.accept(self._switched)
        caches = [each.cached for each in self._loaders if each.cached and each.loads]
        self.check.accept(self._kept, self.seconds / 2, caches)
        if seconds >= SLOW_SECONDS:
            self.is_costly = True
            self._after_slow_load()

    def _is_clean(self, check: ContaminationCheck) -> bool:
        """Tell whether the item has so far left nothing that a later one could see."""
        is_shareable, has_read = self._watch.so_far()
        is_hidden = has_read and (check.caches_grew or self._hides_reads(self._watch.libraries()))
        return is_shareable and not is_hidden and not check.has_changed(mid_task=True)

    def _own_miss(self) -> None:
        if self.check:
            self.check.caches_grew |= self.check.state.new_misses() > 1

    def _repeat(self, load: _Load) -> None:
        assert self._scope
        self._watch.repeat(load.events)
        for kind, subject in load.notes:
            self._scope.note(kind, (subject,))

    def _are_fixed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Tell whether every item would pass these, as a global keeps no key to tell them apart."""
        frame = outside(sys._getframe(1))
        given = [*args[_is_class(args) :], *kwargs.values()]
        known = [*self._fixed, *(_constants(frame) if frame and given else ())]
        paths = {
            getattr(each._binding, "path", "") for each in self._fixed if isinstance(each, Data)
        }
        return all(
            any(each is other for other in known)
            or (isinstance(each, str | PurePath) and str(each) in paths)
            for each in given
        )


def _constants(frame: FrameType) -> Iterator[object]:
    """Yield the constants and globals that some code spells, unless a variable has the same."""
    code, variables = frame.f_code, [*frame.f_locals.values()]
    for each in (*code.co_consts, *map(frame.f_globals.get, code.co_names)):
        if not any(each is variable for variable in variables):
            yield each


def _may_load(function: FunctionType, cached: Any) -> bool:
    if cached:
        return not cached.cache_info().currsize
    if function.__code__.co_varnames[:1] == ("cls",):
        return True
    values = (function.__globals__.get(name, ()) for name in function.__code__.co_names)
    return any(each is None or type(each) is dict for each in values)


def _is_class(args: tuple[Any, ...]) -> bool:
    return bool(args) and issubclass(type(args[0]), type)


def _key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    key = args, *kwargs.items(), *map(type, (*args, *kwargs.values()))
    with suppress(Exception):
        hash(key)
        return key
    return None


def _label(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Spell the arguments that are the same in every process."""
    given = (*args, *kwargs.values())
    return repr([e for e in given if type(e) in SCALARS and not str(e).startswith("/")])


@cache
def _detour(free: int) -> CodeType:
    """Return code that passes a call on. It must have as many free variables as the function."""
    names = ", ".join(f"_{n}" for n in range(free))
    made: dict[str, Any] = {}
    source = f"""
def make({names}):
    def detour(*args, **kwargs):
        loader = "loader"
        return loader[0](*args, **kwargs)
        {names}
    return detour
"""
    exec(compile(source, __file__, "exec"), made)
    code: CodeType = made["make"](*range(free)).__code__
    return code.replace(co_name="<hook>")


# The hooks that ask who has made a call look past frames of this name.
for _function in (_Loader.__call__, Loaders.call, Loaders._measure):
    _function.__code__ = _function.__code__.replace(co_name="<hook>")
