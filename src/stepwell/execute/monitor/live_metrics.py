"""Publishing what a step has logged while it still runs, so that its curves can be watched."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from stepwell.execute.messages import take_frames
from stepwell.execute.monitor.blanking import blank_metrics
from stepwell.model import serial
from stepwell.model.errors import StepwellError
from stepwell.model.metrics import NOT_FINITE
from stepwell.model.records import MetricPoint
from stepwell.model.secrecy import secret_values
from stepwell.store.folders import LIVE_METRICS, LiveLog
from stepwell.store.store import Store

INTERVAL_SECONDS = 1


class LiveMetrics:
    """It has a thread, as a slow bucket mustn't hold up the step. A fault only ends the curves."""

    def __init__(
        self,
        store: Store,
        folder: str,
        notes: Path,
        marker: bytes,
        join: Callable[[list[MetricPoint]], list[MetricPoint]] = list,
    ) -> None:
        """`join` puts the points of earlier attempts before the first ones."""
        self._join = join
        self._volume = store.volume
        self._key = f"{folder}/{LIVE_METRICS}"
        self._notes = notes
        self._marker = marker
        self._buffer = bytearray()
        self._log: LiveLog | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="stepwell-metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """From here on, the step's record has its metrics."""
        self._closed.set()
        self._thread.join()
        if self._log:
            with suppress(StepwellError, OSError):
                self._volume.delete(self._key)

    def _follow(self) -> None:
        with suppress(StepwellError, OSError), self._notes.open("rb", buffering=0) as notes:
            while not self._closed.is_set():
                if points := self._news(notes):
                    if self._log is None:
                        self._volume.delete(self._key)  # a killed attempt's
                        self._log, points = LiveLog(self._volume, self._key), self._join(points)
                    self._log.append(serial.dumps(points) + b"\n")
                if self._log:
                    self._log.upload_if_due()
                self._closed.wait(INTERVAL_SECONDS)

    def _news(self, notes: BinaryIO) -> list[MetricPoint]:
        self._buffer += notes.read()
        frames: Iterator[Any] = take_frames(self._buffer)
        # The process may have served other steps before.
        points = (note for kind, note, *marks in frames if marks == [self._marker])
        # Text makes no curve, and may hold a secret that the host has yet to learn of.
        numbers = [each for each in points if type(each[1]) is not str or each[1] in NOT_FINITE]
        return blank_metrics(numbers, secret_values()) if numbers else []
