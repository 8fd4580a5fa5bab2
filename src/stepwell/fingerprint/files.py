"""Digests of files, remembered so that unchanged data is read only once."""

import errno
import os
import stat
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3

from stepwell.model.debug import debug

if TYPE_CHECKING:
    import sqlite3

_BLOCK = 1 << 18
_SECOND = 1_000_000_000
# File times come from a clock that advances in ticks of up to 10 ms, or on old file systems 2 s.
_FINE_TICK = _SECOND // 50
_COARSE_TICK = 2 * _SECOND
# Waiting for a tick to end pays only if reading the file again would take about as long.
_BYTES_PER_SECOND_OF_WAITING = 50 << 20
_WRITE_BACK = 600 * _SECOND  # By then the system has written a file to the disk.
_LOCK_TIMEOUT = 0.5
_DIGEST_SIZE = 32


def digest_bytes(data: bytes | memoryview) -> str:
    if isinstance(data, memoryview):
        data = data.cast("B") if data.c_contiguous and data.nbytes else data.tobytes()
    return blake3(data).hexdigest()


def digest_of(*items: object) -> str:
    """Digest strings, numbers and nested tuples or lists of them."""
    return blake3(ascii(items).encode()).hexdigest()


def digest_file(path: str | Path) -> str:
    return _read(path)[0]


def signature(status: os.stat_result) -> tuple[int, ...]:
    """Return what changes whenever a file's content does. Unlike mtime, ctime can't be set."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev


class FileDigests:
    """A memory of files' digests, kept between runs in an index that is safe to lose."""

    def __init__(self, index: Path | None) -> None:
        self._index = _DigestIndex(index) if index else None
        self._unsaved: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def digest(self, path: str | Path) -> str:
        status = os.stat(path)
        _require_regular(status, path)
        name = os.fsencode(os.path.abspath(path))
        if known := self._recall(name, status):
            return known
        real_name = os.fsencode(os.path.realpath(path))
        if real_name != name and (known := self._recall(real_name, status)):
            return known
        if status.st_size > _BYTES_PER_SECOND_OF_WAITING:
            debug("hashing %s (%d bytes)", path, status.st_size)
        is_steady = _wait_for_tick(status)
        digest, after = _read(path)
        if is_steady and after == signature(status):
            self._keep(real_name, status, digest)
        return digest

    def remember(self, path: str | Path, digest: str, status: os.stat_result | None = None) -> None:
        """Note the digest of a file that the caller has just written, or linked to."""
        with suppress(OSError):
            status = status or os.stat(path)
            if time.time_ns() - status.st_mtime_ns > _COARSE_TICK or _wait_for_tick(status):
                self._keep(os.fsencode(os.path.realpath(path)), status, digest)

    def close(self) -> None:
        with self._lock:
            if self._index:
                self._index.save(self._unsaved)
            self._unsaved = {}

    def _recall(self, name: bytes, status: os.stat_result) -> str | None:
        with self._lock:
            entry = self._unsaved.get(name) or (self._index and self._index.get(name))
        if not entry:
            return None
        digest = entry[:_DIGEST_SIZE]
        holds = entry == _entry(status, digest, b"") or entry == _entry(status, digest, _boot())
        return digest.hex() if holds else None

    def _keep(self, name: bytes, status: os.stat_result, digest: str) -> None:
        # A power cut can leave zeros in a new file, and all its times as they were.
        is_on_disk = time.time_ns() - status.st_mtime_ns > _WRITE_BACK
        with self._lock:
            self._unsaved[name] = _entry(
                status, bytes.fromhex(digest), b"" if is_on_disk else _boot()
            )


@cache
def _boot() -> bytes:
    """Give what tells this start of the machine from the others, where that is known."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read()
    return b""


def _entry(status: os.stat_result, digest: bytes, boot: bytes) -> bytes:
    """Seal a digest with the signature, so that a damaged entry fails as an outdated one does."""
    return digest + blake3(digest + repr(signature(status)).encode() + boot).digest(16)


def is_settled(changed: int, by: int) -> bool:
    """Tell whether an edit at the time `by`, or later, must give a file another change time."""
    return changed + _tick(changed) <= by


def _tick(changed: int) -> int:
    return _FINE_TICK if changed % _SECOND else _COARSE_TICK


def _wait_for_tick(status: os.stat_result) -> bool:
    """Tell whether any later edit must change the signature. For a big file, wait until it must."""
    tick = _tick(status.st_ctime_ns)
    remaining = status.st_ctime_ns + tick - time.time_ns()
    if remaining <= 0:
        return True
    if remaining > tick or status.st_size < _BYTES_PER_SECOND_OF_WAITING * tick / _SECOND:
        return False
    time.sleep(remaining / _SECOND)
    return True


def _read(path: str | Path) -> tuple[str, tuple[int, ...] | None]:
    """Return a file's digest, and its signature afterwards if that can vouch for the content."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        _require_regular(os.fstat(descriptor), path)
        hasher, size = blake3(), 0
        while block := os.read(descriptor, _BLOCK):
            hasher.update(block)
            size += len(block)
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    # Kernel pseudo-files change without notice. Their stated size gives them away.
    return hasher.hexdigest(), signature(status) if 0 < size == status.st_size else None


def _require_regular(status: os.stat_result, path: str | Path) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))


class _DigestIndex:
    """Keeps entries by path in SQLite. Every fault in it amounts to an entry that isn't there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._readable = True

    def get(self, name: bytes) -> bytes | None:
        if not self._readable:
            return None
        self._readable = False  # After a fault, a lock isn't waited for once per file.
        with self._recovering():
            query = "SELECT entry FROM digests WHERE path = ?"
            rows = self._connect().execute(query, (name,)).fetchall()
            self._readable = True
            return rows[0][0] if rows and isinstance(rows[0][0], bytes) else None
        return None

    def save(self, entries: Mapping[bytes, bytes]) -> None:
        if entries:
            self._disconnect()  # The file may have been deleted or replaced since it was opened.
            with self._recovering(), self._connect() as connection:
                connection.executemany("REPLACE INTO digests VALUES (?, ?)", entries.items())
        self._disconnect()
        self._readable = True

    def _connect(self) -> "sqlite3.Connection":
        import sqlite3

        if self._connection is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                self._path, timeout=_LOCK_TIMEOUT, check_same_thread=False
            )
            self._connection.executescript(
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS digests (path BLOB PRIMARY KEY, entry) WITHOUT ROWID"
            )
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Swallow a fault. Remove an index that is damaged, so that the next write starts anew."""
        import sqlite3

        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self._disconnect()
            damaged = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
            cause = getattr(error, "sqlite_errorname", "")
            if cause.startswith(damaged) or isinstance(error, UnicodeError):
                with suppress(OSError):
                    self._path.unlink()
