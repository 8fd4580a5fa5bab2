"""Gives a task its own stream of each generator that it shares with other tasks.

Every task starts from a copy of the same process, so without this all would draw the same numbers.
"""

import copyreg
import dis
import importlib
import json
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from blake3 import blake3

from stepwell.authoring.definitions import Definition
from stepwell.fingerprint.code.sources import imported_count
from stepwell.fingerprint.generators import (
    generators_in,
    generators_of,
    global_generators,
    process_generators,
    project_modules,
)
from stepwell.libraries.families import GENERATOR_CONSTRUCTORS
from stepwell.libraries.interface import Generator
from stepwell.model.sharing import COPIES, OBJECTS, RandomStream, Seed
from stepwell.reuse.kinds import RandomDraw, RandomSeed

# A maker is a function that makes a generator on first use, and keeps it. This gives the lines of
# each that keep it, or None if a cache keeps what the function returns.
_Makers = dict[CodeType, frozenset[int] | None]

_CONSTRUCTORS = GENERATOR_CONSTRUCTORS | {"Random"}
# A function that has kept no generator after so many chances is left alone.
_MOST_MISSES = 20
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")

_parsed = cache(json.loads)


class _GeneratorUse:
    """One generator while one task has it, with what it takes to tell a draw and to undo it."""

    def __init__(
        self, name: str, generator: Generator, label: str | None, seed: Seed | None = None
    ) -> None:
        """Without a label, the task goes on from the state that the generator has."""
        self.name = name
        self.generator = generator
        # A global generator goes back to its seed, and an object to the state that it had.
        self.found = generator.state() if name == OBJECTS else None
        self.is_moved = label is not None
        if self.is_moved:
            origin = seed.digest if seed else self.found
            generator.reseed(blake3(f"{origin}\0{label}".encode()).digest())
        has_no_spare = self.is_moved or (seed is None and name != OBJECTS)
        self._look: Callable[[], object] = generator.mark if has_no_spare else generator.state
        self._given = self._look()

    def has_drawn(self) -> bool:
        return self._look() != self._given

    def put_back(self) -> None:
        self.generator.restore(self.found)
        self.is_moved, self._given = False, self._look()


class SharedGenerators:
    """The shared generators of a task process, which its tasks have in turn.

    Enter it around each import, as a module that a step imports may seed or make a generator.
    """

    current: "SharedGenerators | None" = None  # These serve the task that is running now.

    def __init__(self, seeds: Mapping[str, Seed]) -> None:
        self._seeds, self.has_seeds = seeds, bool(seeds)
        for name in seeds:  # The pipeline's body may have imported it, in another process.
            importlib.import_module(name)
        self._globals = global_generators()
        self._objects = process_generators()
        self.reset()
        self._loaded_seeds: set[str] = set()  # Loaders have drawn from these.
        self._stream = RandomStream()
        self._uses: list[_GeneratorUse] = []
        self._has_forked = self._has_copied = False
        self._import_depth = 0
        self._before_import: tuple[int, set[str], dict[str, tuple[bool, Any]]] = 0, set(), {}
        self._watched_types: set[type] = set()
        self._lazy = _MakerTracer(self._share)
        os.register_at_fork(before=self._note_fork)

    def begin(self, stream: RandomStream) -> None:
        SharedGenerators.current, self._stream = self, stream
        self._has_forked = self._has_copied = False
        self._uses = []
        for name, generator in self._globals.items():
            seed = self._seeds.get(name)
            label = self._label(name) if seed else None
            self._uses.append(_GeneratorUse(name, generator, label, seed))
        self._share(self._objects)
        self._lazy.watch(process_makers())

    def share_arguments(self, arguments: Mapping[str, object]) -> None:
        if self._stream.shared:
            self._share(generators_in(arguments[name] for name in self._stream.shared))

    def shared_objects(self) -> list[object]:
        return [use.generator.source for use in self._uses if use.name == OBJECTS]

    def position(self) -> str:
        """Return a word for how far the generator objects are from where the script made them.

        It is empty if they are just there. A run inside the task adds it to its streams' labels.
        """
        objects = [use for use in self._uses if use.name == OBJECTS]
        drawn = sorted(str(use.generator.state()) for use in objects if use.has_drawn())
        label = self._label(OBJECTS) if objects else None
        return blake3(f"{label} {drawn}".encode()).hexdigest(8) if label or drawn else ""

    @contextmanager
    def apart(self, label: str | None) -> Iterator[Callable[[], bool]]:
        """Give a loader its own stream of each seeded generator, whichever item happens to call it.

        Without a label it draws from the item's. Afterwards, the function that it yields tells
        whether any item would have loaded the same.
        """
        uses = [use for use in self._uses if use.name != OBJECTS]
        own = [use for use in uses if label and use.name in self._seeds and not use.has_drawn()]
        states = [use.generator.state() for use in own]
        for use in own:
            use.generator.reseed(
                blake3(f"{self._seeds[use.name].digest}\0{label}".encode()).digest()
            )
        marks = {id(use): use.generator.mark() for use in self._uses}
        known, is_steady = {use.name for use in uses}, [True]
        try:
            yield lambda: is_steady[0]
            drawn = [use for use in self._uses if use.generator.mark() != marks.get(id(use))]
            self._loaded_seeds.update(use.name for use in drawn if use in own)
            others = {u.name for u in drawn if u not in own and id(u) in marks}
            loaded = global_generators()
            seeded = (
                loaded[name].is_seeded() for name in {*others, *loaded.keys() - known} & {*loaded}
            )
            is_steady[0] = OBJECTS not in others and not any(seeded)
        finally:
            for use, state in zip(own, states, strict=True):
                use.generator.restore(state)

    def has_moved(self, names: Iterable[str]) -> bool:
        """Tell whether the task has seeded one of these generators, or drawn from it."""
        return any(use.has_drawn() for name in names for use in self._uses if use.name == name)

    def keep_loaded(self) -> set[tuple[str, str]]:
        """Share the generators that a loader has made with later items, and give its seeds."""
        known = {id(each.source) for each in self._objects}
        new = (use.generator for use in self._uses if use.name == OBJECTS)
        self._objects = [*self._objects, *(each for each in new if id(each.source) not in known)]
        return {(RandomSeed.name, name) for name in self._loaded_seeds}

    @contextmanager
    def across_fork(self) -> Iterator[None]:
        """Let a task go on in a fork as if there had been none. Python reseeds `random` there."""
        has_forked, state = self._has_forked, random.getstate()
        is_seeded = self._globals["random"].is_seeded()
        yield
        self._has_forked = has_forked
        if is_seeded:
            random.setstate(state)

    def reset(self) -> None:
        """Put the global generators as a new process has them, since all forks have the same."""
        for name in self._globals:
            self._reset(name)

    def after_call(self) -> None:
        """Put back each generator that wasn't drawn from, as the result may hold it."""
        for use in self._uses:
            if use.name == OBJECTS and use.is_moved and not use.has_drawn():
                use.put_back()

    def end(self) -> list[tuple[str, str]]:
        """Make the generators fit for a map's next item, and give the task's reads of them."""
        self._lazy.stop()
        reads = {(RandomSeed.name, name) for name, seed in self._seeds.items() if seed.is_from_body}
        reads.update((RandomSeed.name, name) for name in self._loaded_seeds)
        if self._has_copied:
            reads.add((RandomDraw.name, COPIES))
        for use in reversed(self._uses):
            generator, has_drawn = use.generator, use.has_drawn()
            if has_drawn or self._has_forked or generator.may_have_drawn_elsewhere():
                if use.name != OBJECTS:
                    reads.add((RandomSeed.name, use.name))
                if use.name == OBJECTS or use.name in self._seeds:
                    reads.add((RandomDraw.name, use.name))
            if use.name == OBJECTS and (has_drawn or use.is_moved):
                use.put_back()
            elif has_drawn:  # The task may have seeded it.
                self._reset(use.name)
        loaded = global_generators()
        # What the task drew from a library that it imported itself can't be told.
        reads.update((RandomSeed.name, name) for name in loaded.keys() - self._globals.keys())
        self._globals = loaded | self._globals
        self._uses = []
        return sorted(reads)

    def __enter__(self) -> None:
        self._import_depth += 1
        if self._import_depth == 1:
            states = {n: (e.is_seeded(), e.state()) for n, e in global_generators().items()}
            self._before_import = imported_count(), set(sys.modules), states

    def __exit__(self, *_: object) -> None:
        self._import_depth -= 1
        count, modules, states = self._before_import
        if self._import_depth or imported_count() == count:
            return
        # A script would import the module once, and its steps would draw one after another.
        for name, generator in global_generators().items():
            was_seeded, state = states.get(name, (False, None))
            is_new = generator.is_seeded() and generator.state() != state
            if is_new and (generator.is_fresh() or not was_seeded):
                self._uses.append(_GeneratorUse(OBJECTS, generator, self._label(OBJECTS)))
        fresh = {name: each for name, each in project_modules().items() if name not in modules}
        self._share(generators_of(fresh))
        self._lazy.watch(_makers_in(fresh.values()))

    def _label(self, name: str) -> str | None:
        return None if name in self._stream.kept else self._stream.label

    def _reset(self, name: str) -> None:
        if seed := self._seeds.get(name):
            self._globals[name].restore(_parsed(seed.state))
        else:
            self._globals[name].unseed()

    def _share(self, generators: Iterable[Generator]) -> bool:
        """Give the task its own stream of each, and tell whether any of them was new."""
        known = {id(use.generator.source) for use in self._uses}
        new = [each for each in generators if id(each.source) not in known]
        for generator in new:
            self._uses.append(_GeneratorUse(OBJECTS, generator, self._label(OBJECTS)))
            self._watch_copies(type(generator.source))
        return bool(new)

    def _watch_copies(self, kind: type) -> None:
        """Note when a generator is copied, as a model's `clone` does, since draws then hide."""
        if kind in self._watched_types:
            return
        self._watched_types.add(kind)
        usual: Callable[[Any], Any] = copyreg.dispatch_table.get(kind) or (
            lambda source: source.__reduce_ex__(4)
        )

        def reduce(source: object) -> Any:
            self._has_copied |= any(source is each for each in self.shared_objects())
            return usual(source)

        copyreg.pickle(kind, reduce)

    def _note_fork(self) -> None:
        self._has_forked = True


def _makers_in(modules: Iterable[ModuleType]) -> _Makers:
    found: _Makers = {}
    for function, cached in (each for module in modules for each in functions_in(module)):
        code = function.__code__
        if _CONSTRUCTORS.isdisjoint(code.co_names):
            continue
        if cached:
            found[code] = None
        elif lines := frozenset(line for line, _ in fillings(code)):
            found[code] = lines
    return found


@cache
def process_makers() -> _Makers:
    """Find the project's functions that make a generator on first use. Call it before forking."""
    return _makers_in(project_modules().values())


def functions_in(module: ModuleType) -> Iterator[tuple[FunctionType, Any]]:
    """Yield the module's functions and methods, each with the cache of its results, if any."""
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
            yield member.__wrapped__, member
        elif kind is FunctionType:
            yield member, None


def fillings(code: CodeType) -> Iterator[tuple[int, str]]:
    """Yield the line and the name wherever one is filled in after a test, as `if RNG is None`."""
    instructions = list(dis.get_instructions(code))
    loaded: dict[object, set[object]] = {}  # Each line loads these names.
    tested_until: dict[object, int] = {}  # The branch after a test of each name ends here.
    for position, each in enumerate(instructions):
        line = each.positions and each.positions.lineno
        if each.opname in _LOADS and isinstance(each.argval, str):
            loaded.setdefault(line, set()).add(each.argval)
        elif "JUMP" in each.opname:
            tested_until |= dict.fromkeys(loaded.get(line, ()), each.argval)
        elif line and each.opname in (*_STORES, "STORE_SUBSCR"):
            target = each if each.opname in _STORES else instructions[position - 2]
            if isinstance(target.argval, str) and each.offset < tested_until.get(target.argval, 0):
                yield line, target.argval


class _MakerTracer:
    """Catches a shared generator that a step makes on first use, before anything draws from it.

    A script makes it once, and each step goes on where the last one stopped. Here every task would
    make it anew from the same seed. Only a program that has such a function is traced. Each new
    generator goes to `share`, which tells whether it was new indeed.
    """

    def __init__(self, share: Callable[[list[Generator]], bool]) -> None:
        self._share = share
        self._makers: _Makers = {}
        self._misses: Counter[CodeType] = Counter()

    def watch(self, makers: _Makers) -> None:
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
        before: dict[int, Generator] | None = None  # It is set while a line that keeps one runs.

        def follow(frame: FrameType, event: str, value: object) -> Any:
            nonlocal before
            if lines is None and event == "return":
                self._offer(code, generators_in([value]))
            elif before is not None:
                self._offer(code, [each for key, each in _held().items() if key not in before])
            is_filling = lines and frame.f_lineno in lines and event == "line"
            before = _held() if is_filling and code in self._makers else None
            return follow

        return follow

    def _offer(self, maker: CodeType, generators: list[Generator]) -> None:
        self._misses[maker] += not self._share(generators)
        if self._misses[maker] >= _MOST_MISSES:
            self._makers.pop(maker, None)
            if not self._makers:
                self.stop()


def _held() -> dict[int, Generator]:
    return {id(each.source): each for each in generators_of(project_modules())}
