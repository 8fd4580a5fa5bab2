"""Telling the tasks of a batch apart in the one stream of their output."""

import os
import re
from collections import deque
from collections.abc import Callable

from stepwell.authoring.callsite import is_ours
from stepwell.execute.process.announcing import ANNOUNCEMENT
from stepwell.model.secrecy import note_secrets

MAX_LOG_BYTES = 32 << 20
_KEPT_END = 1 << 20
_LONGEST_LINE = 1 << 16
_LONGEST_SECRET = 1 << 13
# As `faulthandler` writes a frame. A traceback has a comma after the line's number.
_CRASH_FRAME = re.compile(rb'  File "(.*)", line \d+ in (\S+)\n')


class Output:
    """Calls `on_lines` with a task's position in the batch and whole lines, as they come."""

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
        self._cut = 0
        self._end = bytearray()
        self._beneath_the_step = False
        self.finished: deque[bytes] = deque()

    def feed(self, data: bytes) -> None:
        pieces = ANNOUNCEMENT.split(self._partial + data)
        note_secrets(os.fsdecode(bytes.fromhex(each.decode())) for each in pieces[1::2])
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
        """What came after the last marker."""
        self._emit(self._partial)
        self._close_cut()
        rest = bytes(self._current)
        self._partial, self._current = b"", bytearray()
        return rest

    def _close_cut(self) -> None:
        """Of too long a log, the start and the end are kept."""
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
        """A crash's stack ends with Stepwell's frames, and those of whatever started it."""
        frame = _CRASH_FRAME.fullmatch(line)
        ours = frame is not None and is_ours(os.fsdecode(frame[1]))
        self._beneath_the_step = frame is not None and (
            self._beneath_the_step or (ours and frame[2] == b"run_batch")
        )
        return not ours and not self._beneath_the_step
