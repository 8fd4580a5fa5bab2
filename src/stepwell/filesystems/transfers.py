"""Progress of large uploads and downloads, for whoever draws it."""

from collections.abc import Callable

LARGE_BYTES = 16 << 20

_listener: Callable[[str, int, int], None] | None = None


def report_transfers(listener: Callable[[str, int, int], None] | None) -> None:
    """Have `listener(label, bytes done, bytes in all)` called, from any thread.

    Only the last call for a transfer has the two numbers equal, also when the transfer fails.
    """
    global _listener
    _listener = listener


class Progress:
    """One transfer, which ends with the `with` block."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._listener = _listener
        self._size = 0

    def update(self, done: int, size: int) -> None:
        if self._listener and size >= LARGE_BYTES and done < size:
            self._size = size
            self._listener(self._label, done, size)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._listener and self._size:
            self._listener(self._label, self._size, self._size)
