"""What a task prints and logs while it runs, on its way to the driver and the store.

All of it passes through here, so this is where its secrets are blanked.
"""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepwell.authoring.callsite import is_ours
from stepwell.execute.blanker import blank_metrics
from stepwell.execute.messages import take_frames
from stepwell.execute.process.announcements import ANNOUNCEMENT
from stepwell.model import secrecy, serial
from stepwell.model.errors import StepwellError
from stepwell.model.metrics import NOT_FINITE
from stepwell.model.records import MetricPoint
from stepwell.store.folders import LIVE_METRICS, LiveLog
from stepwell.store.store import Store

MAX_LOG_BYTES = 32 << 20
_KEPT_END = 1 << 20
_LONGEST_LINE = 1 << 16
_LONGEST_SECRET = 1 << 13
# This matches a frame as `faulthandler` writes it. A traceback has a comma after the line's number.
_CRASH_FRAME = re.compile(rb'  File "(.*)", line \d+ in (\S+)\n')
INTERVAL_SECONDS = 1
_REST_FACTOR = 10  # A pause is at least so many times the processor time that a chore took.


class OutputSplitter:
    """Tells the tasks of a batch apart in the one stream of their output.

    It calls `on_lines` with a task's position in the batch and with whole lines, as they come.
    """

    def __init__(
        self,
        marker: bytes,
        on_lines: Callable[[int, bytes], None],
        blank: Callable[[bytes], bytes],
    ) -> None:
        self._blank = blank
        self._marker = marker
        self._on_lines = on_lines
        self._position = 0
        self._partial = b""
        self._current = bytearray()
        self._cut = 0  # So many bytes have come since the log grew too long,
        self._end = bytearray()  # and these are the last of them.
        self._beneath_the_step = False
        self.finished: deque[bytes] = deque()  # These are the whole logs of tasks that ended.

    def feed(self, data: bytes) -> None:
        pieces = ANNOUNCEMENT.split(self._partial + data)
        secrecy.note_secrets(os.fsdecode(bytes.fromhex(each.decode())) for each in pieces[1::2])
        *ended, rest = b"".join(pieces[::2]).split(self._marker)
        for text in ended:
            self._emit(text)
            self._close_cut()
            self.finished.append(bytes(self._current))
            self._current.clear()
            self._position += 1
        # A progress bar ends its lines with a carriage return.
        cut = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1
        if len(rest) - cut > _LONGEST_LINE:
            # A cut at a space goes through no secret.
            cut = len(rest) - _LONGEST_SECRET
            cut = rest.rfind(b" ", cut - _LONGEST_SECRET, cut) + 1 or cut
        self._emit(rest[:cut])
        self._partial = rest[cut:]

    def rest(self) -> bytes:
        """Return what came after the last marker."""
        self._emit(self._partial)
        self._close_cut()
        rest = bytes(self._current)
        self._partial, self._current = b"", bytearray()
        return rest

    def _close_cut(self) -> None:
        """Finish a log that is too long, of which the start and the end are kept."""
        if self._cut:
            dropped = self._cut - len(self._end)
            mark = (
                f"\n[Stepwell cut {dropped:,} bytes of output here]\n".encode() if dropped else b""
            )
            self._current += mark + self._end
            self._on_lines(self._position, mark + bytes(self._end))
            self._cut, self._end = 0, bytearray()

    def _emit(self, text: bytes) -> None:
        if self._beneath_the_step or _CRASH_FRAME.search(text):
            lines = text.splitlines(keepends=True)
            text = b"".join([line for line in lines if self._is_the_users(line)])
        text = self._blank(text)
        if len(self._current) + len(text) > MAX_LOG_BYTES - _KEPT_END or self._cut:
            self._cut += len(text)
            self._end += text
            del self._end[:-_KEPT_END]
        elif text:
            self._current += text
            self._on_lines(self._position, text)

    def _is_the_users(self, line: bytes) -> bool:
        """Tell a line of the user's from the frames of Stepwell's that end a crash's stack."""
        frame = _CRASH_FRAME.fullmatch(line)
        ours = frame is not None and is_ours(os.fsdecode(frame[1]))
        self._beneath_the_step = frame is not None and (
            self._beneath_the_step or (ours and frame[2] == b"run_batch")
        )
        return not ours and not self._beneath_the_step


class LiveMetrics:
    """Publishes what a step has logged while it still runs, so that its curves can be watched."""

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
        self._offset, self._buffer = 0, bytearray()
        self._log: LiveLog | None = None
        self._ticker = Ticker(self._publish, INTERVAL_SECONDS)

    def close(self) -> None:
        """Remove the published points, since the step's record has them from here on."""
        self._ticker.close()
        if self._log:
            with suppress(StepwellError, OSError):
                self._volume.delete(self._key)

    def _publish(self) -> None:
        if points := self._new_points():
            if self._log is None:
                self._volume.delete(self._key)  # A killed attempt may have left it.
                self._log, points = LiveLog(self._volume, self._key), self._join(points)
            self._log.append(serial.dumps(points) + b"\n")
        if self._log:
            self._log.upload_if_due()

    def _new_points(self) -> list[MetricPoint]:
        with self._notes.open("rb", buffering=0) as notes:
            notes.seek(self._offset)
            self._buffer += notes.read()
            self._offset = notes.tell()
        frames: Iterator[Any] = take_frames(self._buffer)
        # The process may have served other steps before.
        points = (note for kind, note, *marks in frames if marks == [self._marker])
        # Text makes no curve, and may hold a secret that the monitor has yet to learn of.
        numbers = [each for each in points if type(each[1]) is not str or each[1] in NOT_FINITE]
        return blank_metrics(numbers, secrecy.secret_values()) if numbers else []


class Ticker:
    """Does a chore in a thread beside a task, so that a slow store doesn't hold the task up.

    It calls the chore at once, and then after each pause. A fault only skips that turn.
    """

    def __init__(self, chore: Callable[[], None], seconds: float) -> None:
        self._chore, self._seconds = chore, seconds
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
            pause = max(self._seconds, _REST_FACTOR * (time.thread_time() - began))
