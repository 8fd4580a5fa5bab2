"""These hooks notice the uses of a function that leave no mark in its code.

A compiler such as Numba's reads the code and never calls it, and a fork calls its own copy.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from .journal import Op
from .recorder import recorder

# This has the file and the first line of each function whose code has been looked at.
_inspected: set[tuple[str, int]] = set()
_forks: list[None] = []
_reports: list[Callable[[], None]] = []


@cache
def watch() -> None:
    """Begin to watch, for the rest of the process."""
    sys.addaudithook(_audit)
    os.register_at_fork(before=lambda: _forks.append(None))


@contextmanager
def own_fork() -> Iterator[None]:
    """Make a fork whose copy reports its own uses, so that it hides none."""
    earlier = len(_forks)
    try:
        yield
    finally:
        del _forks[earlier:]


def run_test(code: CodeType) -> Callable[[], bool]:
    """Return a test of whether a function may have been used by then."""
    from ...fingerprint.code import marks

    is_marked, place = marks.run_test(code), (code.co_filename, code.co_firstlineno)
    return lambda: is_marked() or place in _inspected or bool(_forks)


def report_at_exit(path: str, module: CodeType) -> None:
    """Have a child say, as it ends, which functions of a file it has never used."""
    watch()
    codes = [module]
    for code in codes:
        codes += (each for each in code.co_consts if type(each) is CodeType)

    # The tests wait until the end, as their trial would fail in the audit hook that calls this.
    def report() -> None:
        with recorder, suppress(OSError):  # The step is over, and its journal is gone.
            used = {code.co_firstlineno for code in codes[1:] if run_test(code)()}
            recorder.emit(Op.IDLE, path, sorted({e.co_firstlineno for e in codes[1:]} - used))

    _reports.append(report)


def report_idle() -> None:
    """Call it last of a child's exit handlers."""
    for report in _reports:
        report()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event != "object.__getattr__" or args[1] != "__code__" or recorder.thread.inside:
        return
    # Stepwell looks at much code. Its picklers, which may copy some, are a library's.
    asker = str(sys._getframe(1).f_globals.get("__name__")) if sys._getframe().f_back else ""
    if type(args[0]) is FunctionType and not asker.startswith(("stepwell.", "_stepwell.")):
        recorder.run(_note, args[0])


def _note(function: FunctionType) -> None:
    _inspected.add((function.__code__.co_filename, function.__code__.co_firstlineno))
