"""The state of a process that no global of the project leads to, but that steps often change."""

import os
import signal
import sys
from collections.abc import Callable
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

    def accept(self) -> None:
        self._expected = _state()

    def has_changed(self) -> bool:
        return _state() != self._expected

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


def _state() -> dict[str, object]:
    """Read the state. What must count as changed is a new object, which equals no other."""
    found: dict[str, object] = {
        "streams": _streams(),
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
