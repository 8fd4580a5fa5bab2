"""JSON for records. File names that aren't valid UTF-8 survive it."""

from contextlib import suppress
from typing import TypeVar

import msgspec

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode


def dumps(record: object) -> bytes:
    try:
        return _encode(record)
    except UnicodeEncodeError:
        import json

        return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()


def readable(record: object) -> bytes:
    """Indented, and with a closing line break."""
    data = dumps(record)
    with suppress(msgspec.DecodeError):
        data = msgspec.json.format(data, indent=2)
    return data + b"\n"


def loads(data: bytes, kind: type[T]) -> T:
    """Raises ValueError unless the data is a whole record of that kind."""
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError:
            import json

            return msgspec.convert(json.loads(data), kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from error


def loads_or_none(data: bytes | None, kind: type[T]) -> T | None:
    try:
        return None if data is None else loads(data, kind)
    except ValueError:
        return None
