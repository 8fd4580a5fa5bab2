"""All that Stepwell knows of particular libraries, and the registry that finds it.

Each library has a module in `adapters` that is named as the library is imported, and that defines
`ADAPTER`. `interface.py` documents what an adapter can say. No list names the modules: the
registry looks at that folder, and loads a module only when something asks about it. Libraries of
which only a common habit is known have no module, and are listed in `families.py`.

Child interpreters load this package by path, under another name and perhaps in Python 3.10. So
its modules use only relative imports and the standard library at their top.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from .families import FAMILIES, PREFIXES
from .interface import Adapter, FileFormat, Notebook, Traits

_FOLDER = os.path.join(os.path.dirname(__file__), "adapters")
_MODULES = frozenset(
    name[:-3] for name in os.listdir(_FOLDER) if name.endswith(".py") and name[0] != "_"
)
_KNOWN = _MODULES.union(FAMILIES)
_NO_ADAPTER, _NO_TRAITS = Adapter(), Traits()
_MOST_CLASSES = 50_000

_adapters: dict[str, Adapter] = {}
_loaded: tuple[int, Mapping[str, Adapter]] = 0, {}  # These were loaded with so many modules.
_loading: list[int] = []  # These threads are loading an adapter.
# Classes are looked up by identity, as a metaclass may define its own equality.
_traits: dict[int, tuple[type, Traits]] = {}


def adapter_for(module: str) -> Adapter:
    """Return the adapter of the library that has this module. An unknown library's is empty."""
    return _adapter(module.partition(".")[0])


def loaded_adapters() -> Mapping[str, Adapter]:
    """Return the adapters of the libraries that this process has imported, by their names."""
    global _loaded
    if get_ident() in _loading:  # A hook on imports is asking, while an adapter is half loaded.
        return {
            name: _adapters[name] for name in sorted(sys.modules.keys() & _KNOWN & {*_adapters})
        }
    # Each item of a map asks several times.
    if _loaded[0] != (modules := len(sys.modules)):
        _loaded = modules, {name: _adapter(name) for name in sorted(sys.modules.keys() & _KNOWN)}
    return _loaded[1]


def loaded_facts(member: str) -> tuple[Any, ...]:
    """Join what the libraries that this process has imported list under one member."""
    return tuple(fact for each in loaded_adapters().values() for fact in getattr(each, member))


@cache
def all_facts(member: str) -> tuple[Any, ...]:
    """Join what all libraries list under one member, whether or not they are imported.

    It only finds a member that an adapter's source gives as a keyword, as in `caches=...`.
    """
    adapters = [*_adapters_spelling(f"{member}="), *FAMILIES.values()]
    return tuple(fact for each in adapters for fact in getattr(each, member))


def is_listed(module: str, member: str) -> bool:
    """Tell whether a module's adapter lists it, or a package around it, under this member."""
    listed = getattr(adapter_for(module), member)
    return any(f"{module}.".startswith(f"{each}.") for each in listed)


def traits_of(kind: type) -> Traits:
    """Return what adapters say of a class. Each trait comes from the nearest base that has it."""
    known = _traits.get(id(kind))
    if known is None:
        if len(_traits) > _MOST_CLASSES:
            _traits.clear()
        found = [each for each in map(exact_traits, kind.__mro__) if each is not _NO_TRAITS]
        known = _traits[id(kind)] = kind, Traits.inherited(found) if found else _NO_TRAITS
    return known[1]


def exact_traits(kind: type) -> Traits:
    """Return what an adapter says of this very class, for uses that a subclass could upset."""
    module = getattr(kind, "__module__", None)
    if not isinstance(module, str):
        return _NO_TRAITS
    traits = adapter_for(module).classes.get(kind.__name__)
    return _NO_TRAITS if traits is None or _is_namesake(module) else traits


@cache
def format_named(codec: str) -> FileFormat | None:
    """Return the format that stores call by this name, without importing its library."""
    classes = (each for a in _adapters_spelling(f'"{codec}"') for each in a.classes.values())
    return next((e.format for e in classes if e.format and e.format.codec == codec), None)


def notebook() -> Notebook | None:
    """Return the notebook whose kernel is this process, or the one that it was forked from."""
    return next((each for each in loaded_facts("notebooks") if each.is_running()), None)


def _is_namesake(module: str) -> bool:
    """Tell whether this is a project's file that is only named like a library, as `redis.py` is."""
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    return os.path.basename(path) == f"{module}.py" and "-packages/" not in path


def _adapter(package: str) -> Adapter:
    if package not in _adapters:
        _adapters[package] = _load(package)
    return _adapters[package]


def _load(package: str) -> Adapter:
    name = package.lstrip("_")  # A library's compiled half is often a package such as `_duckdb`.
    if name not in _MODULES:
        prefix = next((each for each in PREFIXES if package.startswith(each)), package)
        return FAMILIES.get(prefix, _NO_ADAPTER)
    _loading.append(get_ident())
    try:
        adapter: Adapter = import_module(f"{__name__}.adapters.{name}").ADAPTER
    finally:
        _loading.remove(get_ident())
    return adapter


def _adapters_spelling(text: str) -> list[Adapter]:
    """Load only the adapters whose source has this text, as reading is far quicker than loading."""
    return [_adapter(name) for name, source in _sources().items() if text.encode() in source]


@cache
def _sources() -> dict[str, bytes]:
    sources = {}
    for name in sorted(_MODULES):
        with open(os.path.join(_FOLDER, f"{name}.py"), "rb", buffering=0) as file:
            sources[name] = file.read()
    return sources
