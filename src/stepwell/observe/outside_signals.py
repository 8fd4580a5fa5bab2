"""Noting that something outside the run has told a task to end.

A task may catch the signal and return half its work, which must not pass for its result.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_OF_THE_TASK = "signal-to-task"
_OF_A_CHILD = "signal-to-child"
_SAVING_SECONDS = 60


def note(folder: Path, number: int, *, is_child: bool = False) -> None:
    """The keeper calls this before the task can act on the signal."""
    with suppress(OSError):
        (folder / (_OF_A_CHILD if is_child else _OF_THE_TASK)).write_text(f"{number}")


def take(folder: Path) -> signal.Signals | None:
    """The signal that has ended the task. It may well outlive a child, such as a viewer."""
    for name in (_OF_THE_TASK, _OF_A_CHILD):
        if not os.access(f"{folder}/{name}", os.F_OK):  # each item of a map asks
            continue
        with suppress(OSError, ValueError):
            path = folder / name
            number, age = int(path.read_text()), time.time() - path.stat().st_mtime
            path.unlink()
            if name == _OF_THE_TASK or age < _SAVING_SECONDS:
                return signal.Signals(number)
    return None
