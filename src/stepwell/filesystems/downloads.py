"""Writing a stream that may break to a file that appears whole or not at all."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from stepwell.filesystems.faults import Fault, Retries
from stepwell.filesystems.transfers import Progress
from stepwell.model.errors import StorageError

PIECE_BYTES = 1 << 20


class Stream(NamedTuple):
    start: int  # where it was asked to start, or 0 if the server can't resume
    size: int | None  # of the whole file
    pieces: Iterable[bytes]


Opener = Callable[[int, float], Stream]
"""Opens a stream from an offset, with a timeout."""


def save(opener: Opener, target: Path, label: str, retries: Retries, slowness: int = 1) -> str:
    """Download to `target`, and return the content's digest."""
    partial = target.with_name(f".stepwell-{os.urandom(8).hex()}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file, Progress(label) as progress:
                download = _Download(opener, file, progress)
                while not retries.call(download.advance, slowness):
                    pass
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Can't save {label} as {target}: {error.strerror}.",
            "Check that the folder can be written and that the disk has room.",
        ) from error
    return download.hasher.hexdigest()


class _Download:
    def __init__(self, opener: Opener, file: BinaryIO, progress: Progress) -> None:
        self._opener = opener
        self._file = file
        self._progress = progress
        self._furthest = 0
        self.hasher = blake3()

    def advance(self, timeout: float) -> bool:
        """True when done. A stream that got further than any before it costs no attempt."""
        before = self._file.tell()
        stream = self._opener(before, timeout)
        if stream.start != before:
            self._file.seek(0)
            self._file.truncate()
            self.hasher.reset()
        try:
            self._write(stream)
        except Fault:
            if self._file.tell() == stream.size:
                return True
            if self._file.tell() <= self._furthest:
                raise
            self._furthest = self._file.tell()
            return False
        return True

    def _write(self, stream: Stream) -> None:
        for piece in stream.pieces:
            self._file.write(piece)
            self.hasher.update(piece)
            self._progress.update(self._file.tell(), stream.size or 0)
        if stream.size not in (None, self._file.tell()):
            raise Fault("the answer was cut short")
