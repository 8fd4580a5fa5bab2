"""The state of a process that no global of the project leads to, but that steps often change."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from stepwell.fingerprint.settings import library_options


class InterpreterState:
    """Enter it around each import: what a library sets up for itself is no task's doing."""

    def __init__(self) -> None:
        self._expected = _state()
        self._before_import: dict[str, object] = {}
        self._depth = 0

    def has_changed(self) -> bool:
        return _state() != self._expected

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._before_import = _state()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            for name, now in _state().items():
                if self._before_import.get(name) == self._expected.get(name):
                    self._expected[name] = now


def _state() -> dict[str, object]:
    found: dict[str, object] = {
        "streams": _streams(),
        "alarm": signal.getitimer(signal.ITIMER_REAL),
        **library_options(),
    }
    for name, reader in _READERS.items():
        if module := sys.modules.get(name):
            try:
                found[name] = reader(module)
            except (AttributeError, RuntimeError):  # another thread is importing or changing it
                found[name] = object()
    return found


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
    # The next task would draw on a figure that is open, whoever opened it.
    "matplotlib._pylab_helpers": lambda helpers: object() if helpers.Gcf.figs else None,
}
