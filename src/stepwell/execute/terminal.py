"""Passes Ctrl-C and Ctrl-Z on to local steps, which the terminal's own signals don't reach.

Signals belong to the whole process, and so does this module's state.
"""

import os
import signal
import time
from contextlib import suppress

# These are the process groups of the steps and local jobs that are running.
groups: set[int] = set()
_interrupts = 0
_suspended_at: float | None = None
_suspended_seconds = 0.0


def note_interrupt() -> None:
    global _interrupts
    _interrupts += 1


def forget_interrupts() -> None:
    global _interrupts
    _interrupts = 0


def ending_signal() -> signal.Signals:
    """Return the signal that tells a supervisor how to end its step.

    The first Ctrl-C is passed on as SIGINT. The second becomes SIGQUIT, which cuts the step's grace
    short.
    """
    return (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)[min(_interrupts, 2)]


def clock() -> float:
    """Return the seconds that count for a timeout. They stand still while steps are suspended."""
    return (_suspended_at or time.monotonic()) - _suspended_seconds


def suspend_steps(*_: object) -> None:
    global _suspended_at
    _suspended_at = _suspended_at or time.monotonic()
    _send(signal.SIGTSTP)


def continue_steps(*_: object) -> None:
    global _suspended_at, _suspended_seconds
    if _suspended_at:
        _suspended_seconds += time.monotonic() - _suspended_at
        _suspended_at = None
    _send(signal.SIGCONT)


def _send(number: int) -> None:
    for group in list(groups):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
