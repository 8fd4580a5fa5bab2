"""From the names that a code print gives to globals, back to where they live."""

import sys
from typing import Any

from stepwell.fingerprint.values.names import main_name, portable_name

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
