"""Finds what a task does to its copies of its arguments, the globals and the process's settings."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from msgspec.structs import replace

from stepwell.fingerprint.code.sources import imported_count
from stepwell.fingerprint.generators import global_generators
from stepwell.fingerprint.options import library_options
from stepwell.fingerprint.values import buffers
from stepwell.fingerprint.values.holdings import (
    SAMPLE,
    Holdings,
    are_same,
    marks_of,
    may_hold,
)
from stepwell.fingerprint.values.introspection import MISSING, closure_of, namespace_of
from stepwell.fingerprint.values.names import is_project_module, module_of, origin, portable_name
from stepwell.model.sharing import GLOBAL, RESULT, SETTING, Effects, Hold
from stepwell.store.encoding.packer import MAX_PARTS

# The later items of a map look at so many objects of each global, since there may be many items.
_GLANCE = 200


class EffectTracker:
    """Compares the objects that a task can reach, before and after its call.

    In a plain script later steps would see those changes, so the driver has to know of them. It
    serves the tasks of one process, and `code` names the parts of the function's fingerprint. Enter
    it around each import, as a step may import a module and then change its globals.
    """

    def __init__(self, function: object, code: Collection[str]) -> None:
        self._function = inspect.unwrap(function)  # type: ignore[arg-type]
        self._unloaded = list(code)
        self._globals: dict[str, tuple[dict[str, Any], str]] = {}
        # By name, these are the modules and classes whose own members the task may set.
        self._namespaces: dict[str, Mapping[str, Any]] = {}
        self._classes: set[str] = set()
        self._functions: dict[str, tuple[object, ...]] = {}  # This has the state that each keeps.
        self._held: dict[str, Holdings] = {}
        self._bindings: dict[str, dict[str, Any]] = {}
        self._limit_of: Callable[[str], int | None] | None = None  # This is set while a task runs.
        self._hooks = ExitStack()
        self._import_depth, self._imports = 0, imported_count()
        # The globals of a step that came by value lack its own name, so no part leads to them.
        own = getattr(self._function, "__globals__", {})
        if is_project_module(name := str(own.get("__name__"))):
            self._namespaces[portable_name(name)] = own
        self._find_namespaces()

    def __enter__(self) -> None:
        self._import_depth += 1

    def __exit__(self, *_: object) -> None:
        self._import_depth -= 1
        if not self._import_depth and self._imports != imported_count():
            self._imports = imported_count()
            self._find_namespaces()
            self._watch_globals()

    def _find_namespaces(self) -> None:
        parts, self._unloaded = self._unloaded, []
        for part in parts:
            kind, _, dotted = part.partition(":")
            module, _, name = dotted.rpartition(".")
            if name not in (namespace := namespace_of(module, self._function)):
                self._unloaded.append(part)
                continue
            self._namespaces[module] = namespace
            if kind == "global":
                self._globals[part] = namespace, name
            if (
                issubclass(type(cls := namespace[name]), type)
                and origin(module_of(cls)) == "project"
            ):
                dotted = f"{portable_name(module_of(cls))}.{cls.__qualname__}"
                self._namespaces[dotted] = vars(cls)
                self._classes.add(dotted)
            elif kind == "code" and (state := _state_of(namespace[name])):
                self._functions[GLOBAL + dotted] = state
        for value in [each for names in self._namespaces.values() for each in names.values()]:
            if type(value) is ModuleType and origin(value.__name__) == "project":
                self._namespaces.setdefault(portable_name(value.__name__), vars(value))

    def _watch_globals(self) -> None:
        if not self._limit_of:
            return
        for subject, value in self._global_values():
            if subject not in self._held:
                self._held[subject] = Holdings(value, self._limit_of(subject), watched=True)
        for name, namespace in self._namespaces.items():
            if name not in self._bindings:
                self._bindings[name] = dict(namespace)

    def begin(
        self, arguments: Mapping[str, object], wanted: Collection[str], item: int | None
    ) -> None:
        """Note the state before a call: all of the `wanted` subjects, and a sample of others."""
        self._hooks.close()
        self._held, self._bindings = {}, {}
        for position, (name, value) in enumerate(arguments.items()):
            is_whole = name in wanted and not (item and position)
            if may_hold(value):
                self._held[name] = Holdings(value, None if is_whole else SAMPLE, watched=True)
        self._limit_of = lambda name: _GLANCE if item else None if name in wanted else SAMPLE
        self._watch_globals()
        trainable = buffers.trainable(
            each for name, held in self._held.items() if name in wanted for each in held.buffers
        )
        self._reached: set[int] = set()  # These are the ids of those that get a gradient.
        if trainable:
            self._reached = self._hooks.enter_context(buffers.gradients_of(trainable))
        self._settings = _ProcessSettings() if item is None else None

    def end(self, result: object) -> Effects | None:
        self._hooks.close()
        effects = Effects()
        for subject, held in self._held.items():
            marks, is_filled = held.changed()
            if marks:
                effects.changed[subject] = marks
                effects.filled += [subject] if is_filled else []
            trainable = buffers.trainable(held.buffers)
            trained = [t for t in trainable if id(t) in self._reached or buffers.has_gradient(t)]
            if trained:
                effects.trained[subject] = marks_of(trained)
        effects.holds = [
            # An optimizer that has done its work may be returned just for the record.
            replace(hold, trains=False) if hold.subject in effects.changed else hold
            for hold in self._holds(result)
        ]
        for subject, was_none in self._rebound():
            effects.filled += [subject] if was_none and subject not in effects.changed else []
            effects.changed.setdefault(subject, [])
        # A step that gives a real result has made its settings for itself.
        if self._settings and (result is None or type(result) in (bool, str)):
            effects.changed |= {SETTING + name: [] for name in self._settings.changed()}
        self._held, self._bindings, self._limit_of = {}, {}, None
        return effects if effects.changed or effects.holds or effects.trained else None

    def _global_values(self) -> Iterator[tuple[str, object]]:
        for subject, (namespace, name) in self._globals.items():
            if may_hold(value := namespace.get(name)):
                yield subject, value
        yield from self._functions.items()
        yield from closure_of(self._function).items()
        for name in self._classes:
            members = [each for key, each in self._namespaces[name].items() if key[:2] != "__"]
            if held := tuple(e for e in members if may_hold(e) and not hasattr(type(e), "__get__")):
                yield GLOBAL + name, held

    def _rebound(self) -> Iterator[tuple[str, bool]]:
        """Yield the globals and classes that have other values, and whether each had None."""
        for owner, before in self._bindings.items():
            now = self._namespaces[owner]
            if are_same([*before.values()], [*now.values()]):
                continue
            for name in sorted(before.keys() | now.keys()):
                old, new = before.get(name, MISSING), now.get(name, MISSING)
                is_import = old is MISSING and type(new) in (ModuleType, FunctionType)
                if not (name.startswith("__") or is_import or are_same([old], [new])):
                    subject = owner if owner in self._classes else f"{owner}.{name}"
                    yield GLOBAL + subject, old is None or old is MISSING

    def _holds(self, result: Any) -> Iterator[Hold]:
        if not may_hold(result):
            return
        parts: Any = [("", result)]
        if type(result) in (tuple, list, dict) and len(result) <= MAX_PARTS:
            members = result.items() if type(result) is dict else enumerate(result)
            is_given = any(result is each.value for each in self._held.values())
            parts = parts if is_given else [(repr(k), v) for k, v in members if may_hold(v)]
        found = [(part, Holdings(value, SAMPLE)) for part, value in parts]
        counts = Counter(key for _, held in found for key in held.objects) if found[1:] else {}
        for part, held in found:
            if linked := [held.objects[key] for key in held.objects if counts.get(key, 0) > 1]:
                yield self._hold(part, held, RESULT, linked, is_whole=False)
            for subject, source in self._held.items():
                if shared := held.shared_with(source):
                    yield self._hold(part, held, subject, shared, held.value is source.value)

    @staticmethod
    def _hold(part: str, held: Holdings, subject: str, shared: list[Any], is_whole: bool) -> Hold:
        trains = buffers.is_optimizer_of(held.objects.values(), shared)
        return Hold(part, subject, marks_of(shared), is_whole, trains)


def _state_of(function: Any) -> tuple[object, ...]:
    """Return the changeable defaults of a function, and its closure."""
    if type(function) is not FunctionType:
        return ()
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return *filter(may_hold, defaults), *(function.__closure__ or ())


class _ProcessSettings:
    """The seeds, the libraries' options and the variables of this process, before a call."""

    def __init__(self) -> None:
        self._seeds = {name: each.state() for name, each in global_generators().items()}
        self._options = library_options()
        self._variables = _variables()
        self._modules = len(sys.modules)

    def changed(self) -> Iterator[str]:
        used = {n: e for n, e in global_generators().items() if e.state() != self._seeds.get(n)}
        seeded = [name for name, each in used.items() if each.is_seeded() and each.is_fresh()]
        # A step that has drawn numbers has set its seeds for itself.
        if all(name in seeded or name not in self._seeds for name in used):
            yield from (f"the seed of {name}" for name in seeded)
        for name, options in library_options().items():
            if self._options.get(name, options) != options and len(sys.modules) == self._modules:
                yield f"an option of {name}"
        if len(sys.modules) == self._modules:  # Libraries set options and variables at import.
            changed = _variables().items() - self._variables.items()
            yield from (f"the variable {os.fsdecode(name)}" for name, _ in sorted(changed))


def _variables() -> dict[bytes, bytes]:
    """Copy the environment in a way that doesn't count as a read of it."""
    return dict(getattr(os.environb, "_data", {}))
