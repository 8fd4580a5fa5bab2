"""Buckets and web servers share these errors, retries, progress reports and resumable downloads."""

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from blake3 import blake3

from stepwell.model.debug import debug
from stepwell.model.errors import StorageError

T = TypeVar("T")

FIRST_TIMEOUT = 4.0
FIRST_PAUSE = 0.1

_TRANSIENT_STATUSES = (0, 408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    "RequestTimeout",
    "InternalError",
    "ConditionalRequestConflict",
    # An upload's parts are gone: a lost answer had committed them, or another writer won.
    "InvalidBlockList",
    "NoSuchUpload",
)

LARGE_BYTES = 16 << 20

_listener: Callable[[str, int, int], None] | None = None

PIECE_BYTES = 1 << 20


class NoBucketError(StorageError):
    """The server has no such bucket."""


class ChangedError(StorageError):
    """A remote file is no longer the version that was asked for."""

    @classmethod
    def of(cls, url: str) -> "ChangedError":
        return cls(
            f"{url} was changed or removed while the run was using it.",
            "Run again, once whatever writes it has finished.",
        )


class RequestError(Exception):
    """A request has failed. Callers turn this into a `StorageError` that names a remedy.

    `status` is 0 if no whole answer came, and `code` is the error code in the answer's body.
    """

    def __init__(
        self,
        reason: str,
        status: int = 0,
        body: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        code = re.search(r'<Code>(\w+)</Code>|"error" *: *"(\w+)"', body)
        self.code = (code[1] or code[2]) if code else ""
        self.status = status
        self.body = body
        self.headers = headers or {}
        super().__init__(f"{reason}, {self.code}" if self.code else reason)

    @property
    def is_transient(self) -> bool:
        return self.status in _TRANSIENT_STATUSES or self.code in _TRANSIENT_CODES


class Retries:
    """This repeats failed requests to one server, and is more patient once it has answered.

    So a wrong endpoint is reported within seconds, and a hiccup in a long run costs nothing. Retry
    libraries don't keep that memory, and draw their jitter from the user's seeded generator.
    """

    def __init__(self) -> None:
        self._answered = False

    def call(self, request: Callable[[float], T], slowness: int = 1) -> T:
        """Call `request(timeout)`. `slowness` multiplies the timeout, and attempts double it."""
        started = time.monotonic()
        for attempt in count():
            try:
                result = request(FIRST_TIMEOUT * slowness * 2**attempt)
            except RequestError as fault:
                self._answered |= fault.status != 0
                attempts, seconds = (8, 120) if self._answered else (6, 5)
                is_late = attempt > 0 and time.monotonic() - started > seconds * slowness
                if not fault.is_transient or attempt + 1 >= attempts or is_late:
                    raise
                debug("attempt %d of %d failed (%s); trying again", attempt + 1, attempts, fault)
                jitter = 0.5 + os.urandom(1)[0] / 512
                time.sleep(FIRST_PAUSE * 2**attempt * jitter)
            else:
                break
        self._answered = True
        return result


def report_transfers(listener: Callable[[str, int, int], None] | None) -> None:
    """Have `listener(label, bytes done, bytes in all)` called, from any thread.

    Only the last call for a transfer has the two numbers equal, also when the transfer fails.
    """
    global _listener
    _listener = listener


class TransferProgress:
    """This tells the listener of one large transfer, which ends with the `with` block."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._listener = _listener
        self._size = 0

    def update(self, done: int, size: int) -> None:
        if self._listener and size >= LARGE_BYTES and done < size:
            self._size = size
            self._listener(self._label, done, size)

    def __enter__(self) -> "TransferProgress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._listener and self._size:
            self._listener(self._label, self._size, self._size)


class DownloadStream(NamedTuple):
    """This is the body of an answer, which holds a file from some offset on."""

    start: int  # This is the offset that was asked for, or 0 if the server can't resume.
    size: int | None  # This is the size of the whole file.
    pieces: Iterable[bytes]


Opener = Callable[[int, float], DownloadStream]
"""An opener takes an offset and a timeout, and opens a stream there."""


def save_download(
    opener: Opener, target: Path, label: str, retries: Retries, slowness: int = 1
) -> str:
    """Download to `target`, which appears whole or not at all, and return the content's digest."""
    partial = target.with_name(f".stepwell-{os.urandom(8).hex()}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file, TransferProgress(label) as progress:
                download = _ResumableDownload(opener, file, progress)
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


class _ResumableDownload:
    """This writes and hashes a file, and goes on from where its stream broke."""

    def __init__(self, opener: Opener, file: BinaryIO, progress: TransferProgress) -> None:
        self._opener = opener
        self._file = file
        self._progress = progress
        self._furthest = 0
        self.hasher = blake3()

    def advance(self, timeout: float) -> bool:
        """Write one more stream, and return True if the file is whole.

        A stream that broke, but got further than any before it, costs no attempt.
        """
        before = self._file.tell()
        stream = self._opener(before, timeout)
        if stream.start != before:
            self._file.seek(0)
            self._file.truncate()
            self.hasher.reset()
        try:
            self._write(stream)
        except RequestError:
            if self._file.tell() == stream.size:
                return True
            if self._file.tell() <= self._furthest:
                raise
            self._furthest = self._file.tell()
            debug("the download broke after %d bytes; going on from there", self._furthest)
            return False
        return True

    def _write(self, stream: DownloadStream) -> None:
        for piece in stream.pieces:
            self._file.write(piece)
            self.hasher.update(piece)
            self._progress.update(self._file.tell(), stream.size or 0)
        if stream.size not in (None, self._file.tell()):
            raise RequestError("the answer was cut short")
