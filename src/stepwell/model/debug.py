"""This module writes the debug log that `STEPWELL_LOG=debug` turns on.

It avoids `logging`, whose handlers and levels belong to the project and reach its steps.
"""

import os
import sys
import time
from contextlib import suppress

VARIABLE = "STEPWELL_LOG"

_is_on = os.environ.get(VARIABLE, "").strip().lower() == "debug"


def is_debugging() -> bool:
    """Tell whether the log is on, for callers whose arguments take work to make."""
    return _is_on


def stop_debugging() -> None:
    """Turn the log off in a task process, whose standard error is the step's own log."""
    global _is_on
    _is_on = False


def debug(message: str, *arguments: object) -> None:
    """Write `message % arguments` to standard error, with the time, the process and the module."""
    if not _is_on:
        return
    from stepwell.model.secrecy import blank, secret_values

    text = blank(message % arguments if arguments else message, secret_values())
    module = sys._getframe(1).f_globals["__name__"].removeprefix("stepwell.")
    now = time.time()
    stamp = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
    # One write keeps a line whole among threads, with no lock that a fork could copy.
    with suppress(OSError):
        os.write(2, f"{stamp} [{os.getpid()}] {module}: {text}\n".encode())
