"""A job tells the driver what happens, and a further node tells the first."""

import threading
from collections.abc import Callable
from contextlib import suppress

from stepwell.execute.output import Ticker
from stepwell.jobs.mailbox import JobUpdate
from stepwell.model.errors import StorageError
from stepwell.model.tasks import TaskOutcome

_SEND_SECONDS = 0.5


class Outbox:
    """Gathers what happens in a job, and sends it as an update twice a second."""

    def __init__(self, put: Callable[[int, JobUpdate], None], sent: int, first: JobUpdate) -> None:
        """`put` stores an update under its number, which goes on from `sent`."""
        self._put, self._sent = put, sent
        self._queued = [first]  # An update stays here until it is in the store.
        self._open = JobUpdate()  # This one is still being added to.
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._send()
        self._ticker = Ticker(self._send, _SEND_SECONDS)

    def add_output(self, index: int, text: bytes) -> None:
        with self._lock:
            self._open.output.append((index, text))

    def add_outcome(self, outcome: TaskOutcome) -> None:
        with self._lock:
            self._open.outcomes.append(outcome)

    def flush(self) -> None:
        with suppress(StorageError):  # If the fault lasts, `close` raises it.
            self._send()

    def close(self, terminated: bool) -> None:
        self._ticker.close()
        self._open.terminated = terminated
        self._send()

    def _send(self) -> None:
        with self._sending:
            with self._lock:
                if self._open != JobUpdate():
                    self._queued.append(self._open)
                    self._open = JobUpdate()
            while self._queued:
                self._put(self._sent, self._queued[0])
                self._sent += 1
                del self._queued[0]
