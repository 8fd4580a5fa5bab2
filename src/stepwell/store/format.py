"""These are the conventions that all parts of a store share: its version, keys and checksums."""

import os
from typing import TypeVar

from msgspec import Struct

from stepwell.filesystems.paths import IGNORE_ALL, IGNORE_FILE, INTERNAL
from stepwell.filesystems.volume import Volume
from stepwell.fingerprint.files import digest_bytes
from stepwell.model import serial
from stepwell.model.errors import StorageError

T = TypeVar("T")

FORMAT = 1
MARKER_KEY = f"{INTERNAL}/format.json"

_SUM_LENGTH = 32
_CHECKED_LINE = b'{"sum":"%s","record":%s}\n'
_RECORD_START = len(_CHECKED_LINE % (b"0" * _SUM_LENGTH, b"")) - 2


class FormatMarker(Struct):
    """The first file of a store. It keeps an older Stepwell from misreading a newer store."""

    format: int  # The store has this version of the format.
    salt: str = ""  # It goes into the digests of values that may be secrets.


def read_marker(volume: Volume, create: bool) -> tuple[FormatMarker, bool]:
    """Return the store's marker and whether it had none. With `create`, a missing one is made."""
    fresh = FormatMarker(FORMAT, os.urandom(16).hex())
    data = volume.get(MARKER_KEY)
    if is_new := data is None:
        if not create:
            return fresh, True
        if volume.local_path("") and not volume.children(""):
            volume.put(IGNORE_FILE, IGNORE_ALL)
        data = volume.create(MARKER_KEY, serial.dumps(fresh))
    found = serial.loads_or_none(data, FormatMarker)
    if found is None:
        raise StorageError(
            f"{volume.url(MARKER_KEY)} is damaged",
            "Delete that file. Steps that read environment variables will then run once more.",
        )
    if found.format != FORMAT:
        raise StorageError(
            f"the store {volume.url()} has format {found.format}, "
            f"and this Stepwell knows format {FORMAT}",
            "Upgrade Stepwell, or name another store with --store.",
        )
    return found, is_new


def object_path(digest: str) -> str:
    """Return the relative path of something that a digest names. It keeps folders small."""
    return f"{digest[:2]}/{digest}"


def dump_checked(record: object) -> bytes:
    """Encode a record as one line of JSON with a checksum, so that any alteration shows."""
    return _with_checksum(serial.dumps(record))


def load_checked(line: bytes | None, kind: type[T]) -> T | None:
    """Decode what `dump_checked` wrote. Return None if it is missing, torn or altered."""
    if line is None:
        return None
    body = line[_RECORD_START:-2]
    return serial.loads_or_none(body, kind) if _with_checksum(body) == line else None


def _with_checksum(body: bytes) -> bytes:
    return _CHECKED_LINE % (digest_bytes(body)[:_SUM_LENGTH].encode(), body)
