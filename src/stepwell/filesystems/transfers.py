"""Buckets and web servers share these errors, retries, progress reports and resumable downloads."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
PIECE_BYTES = 1 << 20

_listener: Callable[[str, int, int], None] | None = None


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


@contextmanager
def transfer_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Give a function of the bytes done and in all. It reports large transfers to the listener."""
    listener, total = _listener, 0

    def update(done: int, size: int) -> None:
        nonlocal total
        if listener and size >= LARGE_BYTES and done < size:
            total = size
            listener(label, done, size)

    try:
        yield update
    finally:
        if listener and total:
            listener(label, total, total)


def version_of(etag: str | None) -> str:
    """Turn an ETag, quoted or not, into a version. A weak one doesn't vouch for the bytes."""
    return "" if not etag or etag.startswith("W/") else etag.strip('"')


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
            with partial.open("xb") as file, transfer_progress(label) as progress:
                digest = _write_streams(opener, file, progress, retries, slowness)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Can't save {label} as {target}: {error.strerror}.",
            "Check that the folder can be written and that the disk has room.",
        ) from error
    return digest


def _write_streams(
    opener: Opener,
    file: BinaryIO,
    progress: Callable[[int, int], None],
    retries: Retries,
    slowness: int,
) -> str:
    """Write and hash a file, going on from where its stream broke, and return its digest."""
    hasher, furthest = blake3(), 0

    def advance(timeout: float) -> bool:
        """Write one more stream, and return True if the file is whole."""
        stream = opener(file.tell(), timeout)
        if stream.start != file.tell():
            file.seek(0)
            file.truncate()
            hasher.reset()
        try:
            for piece in stream.pieces:
                file.write(piece)
                hasher.update(piece)
                progress(file.tell(), stream.size or 0)
            if stream.size not in (None, file.tell()):
                raise RequestError("the answer was cut short")
        except RequestError:
            # A stream that broke, but got further than any before it, costs no attempt.
            if file.tell() != stream.size and file.tell() <= furthest:
                raise
            return file.tell() == stream.size
        return True

    while not retries.call(advance, slowness):
        furthest = file.tell()
        debug("the download broke after %d bytes; going on from there", furthest)
    return hasher.hexdigest()
