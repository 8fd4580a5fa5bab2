"""Digests of files, remembered so that unchanged data is read only once."""

import errno
import os
import stat
import struct
import threading
import time
from binascii import crc32
from collections import Counter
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
_SEAL, _MASK, _BOOT_BYTES = struct.Struct("<I5Q"), (1 << 64) - 1, 13
# From so many lookups in one folder, all its entries are fetched at once.
_LOOKUPS_FOR_FOLDER, _MOST_FETCHED = 50, 200_000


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
        self._unsaved: dict[str, bytes] = {}
        self._folders: dict[str, str] = {}  # These are the real names of folders.
        self._lock = threading.Lock()

    def digest(self, path: str | Path) -> str:
        status = os.stat(path)
        _require_regular(status, path)
        if known := self.recall(name := _absolute(path), status):
            return known
        real_name = self._real(name)
        if real_name != name and (known := self.recall(real_name, status)):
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
                self._keep(os.path.realpath(path), status, digest)

    def close(self) -> None:
        with self._lock:
            if self._index:
                self._index.save(self._unsaved)
            self._unsaved = {}

    def recall(self, path: str, status: os.stat_result) -> str | None:
        """Return the digest of the file at an absolute path, if it is known without reading."""
        if not (entry := self._unsaved.get(path)) and self._index:
            with self._lock:
                entry = self._index.get(path)
        if not entry:
            return None
        digest = entry[:_DIGEST_SIZE]
        boot = _boot() if len(entry) > _DIGEST_SIZE + _SEAL.size else b""
        return digest.hex() if entry == _entry(status, digest, boot) else None

    def _real(self, path: str) -> str:
        """Name a file for the index. A name that is out of date only costs a second hashing."""
        folder, _, name = path.rpartition("/")
        if os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._folders:
            self._folders[folder] = os.path.realpath(folder or "/").rstrip("/")
        return f"{self._folders[folder]}/{name}"

    def _keep(self, name: str, status: os.stat_result, digest: str) -> None:
        # A power cut can leave zeros in a new file, and all its times as they were.
        is_on_disk = time.time_ns() - status.st_mtime_ns > _WRITE_BACK
        entry = _entry(status, bytes.fromhex(digest), b"" if is_on_disk else _boot())
        with self._lock:
            self._unsaved[name] = entry


def _absolute(path: str | Path) -> str:
    text = os.fspath(path)
    return text if text.startswith("/") and "/." not in text else os.path.abspath(text)


@cache
def _boot() -> bytes:
    """Give what tells this start of the machine from the others, where that is known."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read(_BOOT_BYTES)
    return b""


def _entry(status: os.stat_result, digest: bytes, boot: bytes) -> bytes:
    """Join a digest to the signature. With a checksum, a damaged entry fails as an old one does."""
    times = status.st_mtime_ns & _MASK, status.st_ctime_ns & _MASK
    place = status.st_ino & _MASK, status.st_dev & _MASK
    return digest + _SEAL.pack(crc32(digest), status.st_size, *times, *place) + boot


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
        _require_regular(status := os.fstat(descriptor), path)
        hasher, size = blake3(), 0
        # A large buffer would cost a small file more than its hashing does.
        while block := os.read(descriptor, min(_BLOCK, status.st_size + 4096)):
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
        self._lookups: Counter[str] = Counter()
        self._fetched: dict[
            str, dict[bytes, bytes]
        ] = {}  # These folders have all their entries here.

    def get(self, path: str) -> bytes | None:
        folder, name = path.rpartition("/")[0], os.fsencode(path)
        if folder in self._fetched:
            return self._fetched[folder].get(name)
        if not self._readable:
            return None
        self._lookups[folder] += 1
        self._readable = False  # After a fault, a lock isn't waited for once per file.
        with self._recovering():
            if self._lookups[folder] == _LOOKUPS_FOR_FOLDER:
                self._fetch(folder)
            query = "SELECT entry FROM digests WHERE path = ?"
            rows = self._connect().execute(query, (name,)).fetchall()
            self._readable = True
            return rows[0][0] if rows and isinstance(rows[0][0], bytes) else None
        return None

    def _fetch(self, folder: str) -> None:
        start = os.fsencode(folder)
        query = "SELECT path, entry FROM digests WHERE path > ? AND path < ? LIMIT ?"
        rows = (
            self._connect().execute(query, (start + b"/", start + b"0", _MOST_FETCHED)).fetchall()
        )
        if len(rows) < _MOST_FETCHED:
            own = (row for row in rows if row[0].rfind(b"/") == len(start))
            self._fetched[folder] = {name: each for name, each in own if type(each) is bytes}

    def save(self, entries: Mapping[str, bytes]) -> None:
        self._fetched.clear()
        self._lookups.clear()
        if entries:
            self._disconnect()  # The file may have been deleted or replaced since it was opened.
            with self._recovering(), self._connect() as connection:
                rows = ((os.fsencode(path), entry) for path, entry in entries.items())
                connection.executemany("REPLACE INTO digests VALUES (?, ?)", rows)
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
