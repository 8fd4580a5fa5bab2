"""The state of a process that no global of the project leads to, but that steps often change."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from stepwell.fingerprint.options import library_options
from stepwell.libraries import loaded_adapters


class InterpreterState:
    """Tells whether a task has changed the streams, logging, warnings or a library's options.

    The next item of a map can't share the process then. Enter it around each import, as what a
    library sets up for itself is no task's doing.
    """

    def __init__(self) -> None:
        self._expected = _state()
        self._before_import: dict[str, object] = {}
        self._depth = 0

    def has_changed(self, *, mid_task: bool = False, messages: bool = True) -> bool:
        """With `mid_task`, the options that a `with` block may have switched don't count.

        Without `messages`, nor do the settings of logs and warnings.
        """
        now = _state()
        if not messages:
            now |= {name: self._expected[name] for name in _READERS if name in self._expected}
        for library, name in _scoped() if mid_task else ():
            now[library] = {**now[library], name: self._expected.get(library, now[library])[name]}
        return now != self._expected

    def scoped(self) -> dict[tuple[str, str], object]:
        """Return those options as they are now, by their libraries and names."""
        options = library_options()
        return {(library, name): options[library][name] for library, name in _scoped()}

    def accept(self, switched: Mapping[tuple[str, str], object]) -> None:
        """Expect the present state, but for the options that a block has `switched`."""
        now = _state()
        for (library, name), value in switched.items():
            if now[library][name] == value and library in self._expected:
                now[library] = {**now[library], name: self._expected[library][name]}
        self._expected = now

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._before_import = _state()

    def __exit__(self, *_: object) -> None:
        try:
            # The depth stays above zero meanwhile, as reading the state may import an adapter.
            for name, now in _state().items() if self._depth == 1 else ():
                if self._before_import.get(name) == self._expected.get(name):
                    self._expected[name] = now
        finally:
            self._depth -= 1


def _scoped() -> list[tuple[str, str]]:
    options, known = library_options(), loaded_adapters().items()
    return [
        (n, e) for n, each in known if each.options and n in options for e in each.options.scoped
    ]


def _state() -> dict[str, Any]:
    """Read the state. What must count as changed is a new object, which equals no other."""
    found: dict[str, object] = {
        "streams": _streams(),
        "variables": vars(os.environ)["_data"].copy(),
        "alarm": signal.getitimer(signal.ITIMER_REAL),
        "leftovers": object() if _has_leftovers() else None,
        **library_options(),
    }
    for name, reader in _READERS.items():
        if module := sys.modules.get(name):
            try:
                found[name] = reader(module)
            except (AttributeError, RuntimeError):  # Another thread is importing or changing it.
                found[name] = object()
    return found


def _has_leftovers() -> bool:
    try:
        return any(
            each.has_leftovers() for each in loaded_adapters().values() if each.has_leftovers
        )
    except (AttributeError, RuntimeError):  # Another thread is importing or changing a library.
        return True


def _streams() -> object:
    out, error = sys.stdout, sys.stderr
    try:
        return out, error, out.closed, error.closed, os.fstat(1).st_ino, os.fstat(2).st_ino
    except (AttributeError, OSError, ValueError):
        return object()


def _loggers(logging: Any) -> object:
    manager = logging.root.manager
    return manager.disable, [
        (each, each.level, each.propagate, *each.handlers, *each.filters)
        for each in (logging.root, *manager.loggerDict.values())
        if type(each) is not logging.PlaceHolder
        and (each.level or each.handlers or each.filters or not each.propagate)
    ]


_READERS: dict[str, Callable[[Any], object]] = {
    "logging": _loggers,
    "warnings": lambda warnings: warnings.filters.copy(),
}
