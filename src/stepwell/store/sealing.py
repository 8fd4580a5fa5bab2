"""Records with a checksum, so that one which was altered is never taken for a good one."""

from typing import TypeVar

from stepwell.fingerprint.files import digest_bytes
from stepwell.model import serial

T = TypeVar("T")

_SUM_LENGTH = 32
_FORM = b'{"sum":"%s","record":%s}\n'
_START = len(_FORM % (b"0" * _SUM_LENGTH, b"")) - 2


def _sealed(body: bytes) -> bytes:
    return _FORM % (digest_bytes(body)[:_SUM_LENGTH].encode(), body)


def seal(record: object) -> bytes:
    """One line of JSON."""
    return _sealed(serial.dumps(record))


def unseal(line: bytes | None, kind: type[T]) -> T | None:
    if line is None:
        return None
    body = line[_START:-2]
    return serial.loads_or_none(body, kind) if _sealed(body) == line else None
