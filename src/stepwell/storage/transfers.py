"""Progress of large uploads and downloads, for whoever draws it."""

from collections.abc import Callable, Iterable, Iterator

LARGE_BYTES = 16 << 20

_listener: Callable[[str, int, int], None] | None = None


def report_transfers(listener: Callable[[str, int, int], None] | None) -> None:
    """Have `listener(label, bytes done, bytes in all)` called, from any thread.

    The last call for a transfer has the two numbers equal, also when the transfer fails.
    """
    global _listener
    _listener = listener


def reported(pieces: Iterable[bytes], label: str, size: int) -> Iterator[bytes]:
    """Pass the pieces on, and tell the listener how far they have come."""
    listener = _listener
    if listener is None or size < LARGE_BYTES:
        yield from pieces
        return
    done = 0
    try:
        listener(label, done, size)
        for piece in pieces:
            yield piece
            done += len(piece)
            if done < size:
                listener(label, done, size)
    finally:
        listener(label, size, size)
