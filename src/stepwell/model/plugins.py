"""Installed packages extend Stepwell through entry points, and extras enable its optional parts."""

from functools import cache
from importlib.util import find_spec
from typing import Any

from stepwell.model.errors import UsageError


@cache
def plugin_names(group: str) -> list[str]:
    """List the entry points of the group `stepwell.GROUP`, without loading any."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group=f"stepwell.{group}").names)


@cache
def load_plugin(group: str, name: str) -> Any:
    from importlib.metadata import entry_points

    try:
        return entry_points(group=f"stepwell.{group}")[name].load()
    except (ImportError, KeyError) as error:
        raise UsageError(
            f"the {group.removesuffix('s')} '{name}' can't be loaded: {error}",
            "Install the package that provides it again.",
        ) from error


def require_extra(extra: str, user: str, *modules: str) -> None:
    """Raise an error that names the extra, unless these modules are installed.

    `user` is what needs the modules, as the subject of a sentence.
    """
    for module in modules:
        try:
            found = find_spec(module)
        except ImportError:  # Its parent package is missing.
            found = None
        if found is None:
            raise UsageError(
                f"{user} needs {module}, which isn't installed",
                f"Install it: pip install 'stepwell[{extra}]'",
            )
