"""Values that JSON holds exactly."""

from math import isfinite
from typing import Any

import msgspec

_EXACT = frozenset({type(None), bool, int, str})
# Far below the depth at which a decoder would run out of stack.
_MAX_DEPTH = 100
# From this length on, checking all the items at once is quicker than a loop.
_BULK = 16

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def plain_json(value: object) -> bytes | None:
    """Compact JSON, if nothing about the value would be lost in it."""
    if type(value) not in _EXACT and not _are_plain((value,), set(), 0):
        return None
    try:
        return _encode(value)
    except ValueError:  # a lone surrogate, or an int with more digits than Python will print
        return None


def from_json(data: bytes) -> object:
    return _decode(data)


def _are_plain(items: Any, seen: set[int], depth: int) -> bool:
    if len(items) >= _BULK:
        kinds = set(map(type, items))
        if kinds <= _EXACT or (kinds == {float} and isfinite(sum(items))):
            return True
    for item in items:
        kind = type(item)
        if kind in _EXACT or (kind is float and isfinite(item)):
            continue
        if (kind is not list and kind is not dict) or id(item) in seen or depth == _MAX_DEPTH:
            return False
        seen.add(id(item))
        if kind is dict:
            for key in item:
                if type(key) is not str:
                    return False
            item = item.values()
        if not _are_plain(item, seen, depth + 1):
            return False
    return True
