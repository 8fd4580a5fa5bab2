"""Telling the tasks of a batch apart in the one stream of their output."""

from collections import deque
from collections.abc import Callable

_LONGEST_LINE = 1 << 16


class Output:
    """Calls `on_lines` with a task's position in the batch and whole lines, as they come."""

    def __init__(self, marker: bytes, on_lines: Callable[[int, bytes], None]) -> None:
        self._marker = marker
        self._on_lines = on_lines
        self._position = 0
        self._partial = b""
        self._current = bytearray()
        self.finished: deque[bytes] = deque()

    def feed(self, data: bytes) -> None:
        *ended, rest = (self._partial + data).split(self._marker)
        for text in ended:
            self._emit(text)
            self.finished.append(bytes(self._current))
            self._current.clear()
            self._position += 1
        # A progress bar ends its lines with a carriage return.
        cut = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1
        if len(rest) - cut > _LONGEST_LINE:
            cut = len(rest) - len(self._marker)
        self._emit(rest[:cut])
        self._partial = rest[cut:]

    def rest(self) -> bytes:
        """What came after the last marker."""
        self._emit(self._partial)
        rest = bytes(self._current)
        self._partial, self._current = b"", bytearray()
        return rest

    def _emit(self, text: bytes) -> None:
        if text:
            self._current += text
            self._on_lines(self._position, text)
