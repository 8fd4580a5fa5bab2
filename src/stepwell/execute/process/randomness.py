"""Giving a task its own stream of each generator that it shares with other tasks.

Every task starts from a copy of the same process, so without this all would draw the same numbers.
"""

import copyreg
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from blake3 import blake3

from stepwell.execute.process.lazy_generators import LazyGenerators, makers_in, process_makers
from stepwell.fingerprint import generators as g
from stepwell.fingerprint.code.sources import imported_count
from stepwell.model.randomness import COPIES, OBJECTS, Seed, Stream

_parsed = cache(json.loads)


class _Use:
    """One generator, while one task has it."""

    def __init__(
        self, name: str, generator: g.Generator, label: str | None, seed: Seed | None = None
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


class Generators:
    """The shared generators of a task process, which its tasks have in turn.

    Enter it around each import, as a module that a step imports may seed or make a generator.
    """

    current: "Generators | None" = None  # of the task that this process is running

    def __init__(self, seeds: Mapping[str, Seed]) -> None:
        self._seeds = seeds
        for name in seeds:  # the pipeline's body may have imported it, in another process
            importlib.import_module(name)
        self._globals = g.global_generators()
        self._objects = g.process_generators()
        for name in self._globals:
            self._reset(name)
        self._stream = Stream()
        self._uses: list[_Use] = []
        self._has_forked = self._has_copied = False
        self._import_depth = 0
        self._before_import: tuple[int, set[str], dict[str, tuple[bool, Any]]] = 0, set(), {}
        self._watched_types: set[type] = set()
        self._lazy = LazyGenerators(self._share)
        os.register_at_fork(before=self._note_fork)

    def begin(self, stream: Stream) -> None:
        Generators.current, self._stream = self, stream
        self._has_forked = self._has_copied = False
        self._uses = []
        for name, generator in self._globals.items():
            seed = self._seeds.get(name)
            label = self._label(name) if seed else None
            self._uses.append(_Use(name, generator, label, seed))
        self._share(self._objects)
        self._lazy.watch(process_makers())

    def share_arguments(self, arguments: Mapping[str, object]) -> None:
        if self._stream.shared:
            self._share(g.generators_in(arguments[name] for name in self._stream.shared))

    def shared_objects(self) -> list[object]:
        return [use.generator.source for use in self._uses if use.name == OBJECTS]

    def position(self) -> str:
        """How far the task's generator objects are from where the script made them, as a word.

        It is empty if they are just there. A run inside the task adds it to its streams' labels.
        """
        objects = [use for use in self._uses if use.name == OBJECTS]
        drawn = sorted(str(use.generator.state()) for use in objects if use.has_drawn())
        label = self._label(OBJECTS) if objects else None
        return blake3(f"{label} {drawn}".encode()).hexdigest(8) if label or drawn else ""

    def after_call(self) -> None:
        """A result that holds a generator shouldn't depend on a stream that wasn't used."""
        for use in self._uses:
            if use.name == OBJECTS and use.is_moved and not use.has_drawn():
                use.put_back()

    def end(self) -> list[tuple[str, str]]:
        """Make the generators fit for a map's next item, and give the task's reads of them."""
        self._lazy.stop()
        reads = {("seed", name) for name, seed in self._seeds.items() if seed.is_from_body}
        if self._has_copied:
            reads.add(("stream", COPIES))
        for use in reversed(self._uses):
            generator, has_drawn = use.generator, use.has_drawn()
            if has_drawn or self._has_forked or generator.may_have_drawn_elsewhere():
                if use.name != OBJECTS:
                    reads.add(("seed", use.name))
                if use.name == OBJECTS or use.name in self._seeds:
                    reads.add(("stream", use.name))
            if use.name == OBJECTS and (has_drawn or use.is_moved):
                use.put_back()
            elif has_drawn:  # the task may have seeded it
                self._reset(use.name)
        loaded = g.global_generators()
        # What the task drew from a library that it imported itself can't be told.
        reads.update(("seed", name) for name in loaded.keys() - self._globals.keys())
        self._globals = loaded | self._globals
        self._uses = []
        return sorted(reads)

    def __enter__(self) -> None:
        self._import_depth += 1
        if self._import_depth == 1:
            states = {n: (e.is_seeded(), e.state()) for n, e in g.global_generators().items()}
            self._before_import = imported_count(), set(sys.modules), states

    def __exit__(self, *_: object) -> None:
        self._import_depth -= 1
        count, modules, states = self._before_import
        if self._import_depth or imported_count() == count:
            return
        # A script would import the module once, and its steps would draw one after another.
        for name, generator in g.global_generators().items():
            was_seeded, state = states.get(name, (False, None))
            is_new = generator.is_seeded() and generator.state() != state
            if is_new and (generator.is_fresh() or not was_seeded):
                self._uses.append(_Use(OBJECTS, generator, self._label(OBJECTS)))
        fresh = {name: each for name, each in g.project_modules().items() if name not in modules}
        self._share(g.generators_of(fresh))
        self._lazy.watch(makers_in(fresh.values()))

    def _label(self, name: str) -> str | None:
        return None if name in self._stream.kept else self._stream.label

    def _reset(self, name: str) -> None:
        if seed := self._seeds.get(name):
            self._globals[name].restore(_parsed(seed.state))
        else:
            self._globals[name].unseed()

    def _share(self, generators: Iterable[g.Generator]) -> bool:
        """Give the task its own stream of each. False if it had them all already."""
        known = {id(use.generator.source) for use in self._uses}
        new = [each for each in generators if id(each.source) not in known]
        for generator in new:
            self._uses.append(_Use(OBJECTS, generator, self._label(OBJECTS)))
            self._watch_copies(type(generator.source))
        return bool(new)

    def _watch_copies(self, kind: type) -> None:
        """A copy can be drawn from unseen, as scikit-learn's `clone` does."""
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
