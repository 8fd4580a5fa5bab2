"""Records are written as JSON, in a way that keeps file names which aren't valid UTF-8."""

from contextlib import suppress
from typing import TypeVar

import msgspec

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode


def dumps(record: object) -> bytes:
    """Encode a record as compact JSON."""
    try:
        return _encode(record)
    except UnicodeEncodeError:  # Only the standard library writes and reads lone surrogates.
        import json

        return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()


def readable(record: object) -> bytes:
    """Encode a record as indented JSON, with a closing line break."""
    data = dumps(record)
    with suppress(msgspec.DecodeError):
        data = msgspec.json.format(data, indent=2)
    return data + b"\n"


def loads(data: bytes, kind: type[T]) -> T:
    """Decode a record. Raise ValueError unless the data is a whole record of that kind."""
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError:
            import json

            return msgspec.convert(json.loads(data), kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from error


def loads_or_none(data: bytes | None, kind: type[T]) -> T | None:
    """Decode a record. Return None if the data is missing or isn't such a record."""
    try:
        return None if data is None else loads(data, kind)
    except ValueError:
        return None
