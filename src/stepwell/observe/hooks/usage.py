"""These hooks notice the uses of a function that leave no mark in its code.

A compiler such as Numba's reads the code and never calls it, and a fork calls its own copy.
"""

from __future__ import annotations

import os
import sys
from functools import cache
from types import FunctionType
from typing import Any

from .recorder import recorder

# This has the file and the first line of each function whose code has been looked at.
inspected: set[tuple[str, int]] = set()
_forks: list[None] = []


@cache
def watch() -> None:
    """Begin to watch, for the rest of the process."""
    sys.addaudithook(_audit)
    os.register_at_fork(before=lambda: _forks.append(None))


def has_forked() -> bool:
    return bool(_forks)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event != "object.__getattr__" or args[1] != "__code__" or recorder.thread.inside:
        return
    # Stepwell looks at much code. Its picklers, which may copy some, are a library's.
    asker = str(sys._getframe(1).f_globals.get("__name__")) if sys._getframe().f_back else ""
    if type(args[0]) is FunctionType and not asker.startswith(("stepwell.", "_stepwell.")):
        recorder.run(_note, args[0])


def _note(function: FunctionType) -> None:
    inspected.add((function.__code__.co_filename, function.__code__.co_firstlineno))
