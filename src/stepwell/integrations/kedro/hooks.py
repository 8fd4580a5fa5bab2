"""What a node depends on through the hooks that run around it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

from stepwell.fingerprint.code.bytecode import Chain, references
from stepwell.fingerprint.code.composite import Ingredient
from stepwell.fingerprint.code.kinds import MISSING, class_name
from stepwell.fingerprint.project import Project
from stepwell.integrations.kedro.entries import state_of

_AROUND_A_NODE = (
    *("before_dataset_loaded", "after_dataset_loaded", "before_node_run"),
    *("after_node_run", "before_dataset_saved", "after_dataset_saved"),
)
BEFORE_THE_NODES = ("after_context_created", "after_catalog_created", "before_pipeline_run")


@dataclass
class Reach:
    ingredients: list[Ingredient] = field(default_factory=list)
    name: bool = False  # of the node
    tags: bool = False
    metadata: bool = False  # of the node's datasets
    catalog: bool = False  # all of it


class Hooks:
    """Make it before any hook has run."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._project = Project(Path.cwd())
        # A plugin goes on to collect times and ids, and only its code could tell which matter.
        self._as_made = {
            id(plugin): state_of(getattr(plugin, "__dict__", None))
            for plugin in manager.get_plugins()
            if plugin is not None and not inspect.ismodule(plugin)
        }

    def as_made(self, plugin: object) -> dict[str, object]:
        state = self._as_made.get(id(plugin))
        return state if isinstance(state, dict) else {}

    def before_the_nodes(self) -> list[Callable[..., Any]]:
        return [each.function for each in self._implementations(BEFORE_THE_NODES)]

    @cached_property
    def reach(self) -> Reach:
        """Ask once `before_pipeline_run` has had its turn."""
        reach = Reach()
        called = list(self._implementations(_AROUND_A_NODE))
        seen: set[tuple[int, str]] = set()
        for each in called:
            function = getattr(each.function, "__func__", each.function)
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code and not self._project.is_project_file(code.co_filename):
                owner = type(each.plugin) if inspect.ismethod(each.function) else function
                _add(reach, owner, "settings", (owner, self._as_made.get(id(each.plugin))))
                reach.name = reach.metadata = True
                continue
            on_node = _uses(function, "node")
            reach.name |= bool(on_node)
            reach.tags |= any(chain[:1] in ((), ("tags",), ("_tags",)) for chain in on_node)
            reach.catalog |= "catalog" in each.argnames and bool(_uses(function, "catalog"))
            if inspect.ismethod(each.function):
                _follow_method(reach, each.function.__self__, function, seen)
        if called:
            functions = [getattr(each.function, "__func__", each.function) for each in called]
            reach.ingredients.append(Ingredient("kedro", "hooks", functions))
        return reach

    def _implementations(self, names: tuple[str, ...]) -> Iterator[Any]:
        for name in names:
            yield from getattr(self._manager.hook, name).get_hookimpls()


def _uses(function: Any, parameter: str | None = None) -> list[Chain]:
    """The attributes taken from a parameter, by default the first. Empty where it goes whole."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return [()]
    code = function.__code__
    name = parameter or next(iter(code.co_varnames[: code.co_argcount]), None)
    if name is None or {"super", "locals", "vars"} & set(code.co_names):
        return [()]
    return [chain[1:] for chain in references(code).locals if chain[0] == name]


def _follow_method(reach: Reach, owner: object, method: Any, seen: set[tuple[int, str]]) -> None:
    """Only what it takes from `self` counts, so not the times that other hooks keep there."""
    kind = type(owner)
    for chain in _uses(method):
        name = chain[0] if chain and not chain[0].startswith("__") else ""
        if (id(owner), name) in seen:
            continue
        seen.add((id(owner), name))
        member = inspect.getattr_static(owner, name, MISSING)
        inner = getattr(member, "fget", None) if isinstance(member, property) else member
        is_own = name in getattr(owner, "__dict__", ())
        if isinstance(inner, FunctionType) and not is_own:
            _add(reach, kind, name, inner)
            _follow_method(reach, owner, inner, seen)
        elif name and (is_own or not (hasattr(member, "__get__") or hasattr(kind, "__getattr__"))):
            _add(reach, kind, name, _kept(reach, member))
        else:
            names = [*getattr(owner, "__dict__", ()), *getattr(kind, "__slots__", ())]
            state = {each: _kept(reach, getattr(owner, each, None)) for each in names}
            _add(reach, kind, "self", (kind, state))


def _kept(reach: Reach, value: object) -> object:
    """Kedro's own objects hold the session's id, and stand for the whole configuration."""
    from kedro.config import AbstractConfigLoader
    from kedro.framework.context import KedroContext
    from kedro.io import DataCatalog

    if isinstance(value, KedroContext | DataCatalog | AbstractConfigLoader):
        reach.catalog = True
        return class_name(value), getattr(value, "env", None)
    return state_of(value)


def _add(reach: Reach, owner: Any, name: str, value: object) -> None:
    reach.ingredients.append(Ingredient(owner.__module__, f"{owner.__qualname__}.{name}", value))
