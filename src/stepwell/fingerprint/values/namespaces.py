"""From the names that a code print gives to globals, back to where they live."""

import inspect
import sys
from types import CellType, FunctionType
from typing import Any

from stepwell.fingerprint.values.names import main_name, module_of, origin, portable_name
from stepwell.model.effects import CLOSURE

MISSING = object()


def namespace_of(module: str, function: object) -> dict[str, Any]:
    """A module's globals. A function that came by value has its own copy of its module's."""
    own: dict[str, Any] = getattr(function, "__globals__", {})
    if portable_name(own.get("__name__", "")) == module:
        return own
    is_script = module not in sys.modules and module == main_name()
    return getattr(sys.modules.get("__main__" if is_script else module), "__dict__", {})


def global_value(dotted: str, function: object) -> object:
    module, _, name = dotted.rpartition(".")
    return namespace_of(module, function).get(name, MISSING)


def closure_of(function: Any) -> dict[str, CellType]:
    """By subject, the variables that a project's function shares with the one around it."""
    function = inspect.unwrap(function)
    if type(function) is not FunctionType or not function.__closure__:
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {CLOSURE + n: c for n, c in cells} if origin(module_of(function)) == "project" else {}
