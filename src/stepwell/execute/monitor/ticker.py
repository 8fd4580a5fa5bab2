"""Doing a chore beside a long task, at a pace that takes little from it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stepwell.model.errors import StepwellError

_SECONDS = 2.0
_REST = 10  # times the processor time that the chore took


class Ticker:
    """Calls the chore at once, and then every few seconds. A fault only skips that turn."""

    def __init__(self, chore: Callable[[], None]) -> None:
        self._chore = chore
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepwell-ticker", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            began = time.thread_time()
            with suppress(StepwellError, OSError):
                self._chore()
            pause = max(_SECONDS, _REST * (time.thread_time() - began))
