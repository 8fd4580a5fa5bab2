"""Plain data as bytes: JSON where that holds it exactly, and scalars for a digest."""

import io
import marshal
import os
import re
from collections.abc import Collection
from functools import cached_property
from math import isfinite
from typing import Any

import msgspec

_EXACT = frozenset({type(None), bool, int, str})
_MAX_DEPTH = 100  # This is far below the depth at which a decoder would run out of stack.
# From this length on, checking all the items at once is quicker than a loop.
_BULK = 16
_MARSHAL_VERSION = 2  # This is the last version that is blind to identity and interning.
# The root is taken out only where it surely is a whole path or starts one, but it is reported
# wherever it may be. Either doubt then costs a run, and never gives a stale result.
_SURELY = r"""(?<![\w.~-])%s(?![^/"'\n:;,)])"""
_POSSIBLY = r"%s(?![\w-])"

_encode = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode


def plain_json(value: object) -> bytes | None:
    """Return compact JSON, if nothing about the value would be lost in it."""
    if type(value) not in _EXACT and not _are_plain((value,), set(), 0):
        return None
    try:
        return _encode(value)
    except ValueError:  # It has a lone surrogate, or an int that is too long to print.
        return None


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


class ScalarEncoder:
    """Encodes scalars with the project's root taken out, so that a checkout elsewhere agrees.

    It notes whether any text held the root or a secret.
    """

    def __init__(self, root: str, secrets: Collection[str]) -> None:
        self._root = root.rstrip("/")
        self._root_spellings = _spellings([self._root])
        self._secret_spellings = _spellings(secrets)
        self.roots_removed = 0
        self.contains_root = False
        self.contains_secret = False

    def encode(self, items: list[Any]) -> bytes:
        """Return bytes that differ whenever the type or the value of an item does."""
        data = _serialise(items)
        for secret in self._secret_spellings:
            if secret in data and not self.contains_secret:
                self.contains_secret = any(secret in _as_bytes(item) for item in items)
        for root in self._root_spellings:
            if root in data:
                return _serialise(self._without_root(items))
        return data

    def holds_root(self, texts: Collection[str]) -> bool:
        return bool(self._root) and any(len(self._split(text)) > 1 for text in texts)

    def _without_root(self, items: list[Any]) -> list[Any]:
        possibly = re.compile(_POSSIBLY % re.escape(self._root))
        relative = items.copy()
        for position, item in enumerate(items):
            if not isinstance(item, str | bytes):
                continue
            text = os.fsdecode(item)
            self.contains_root = self.contains_root or bool(possibly.search(text))
            if len(pieces := self._split(text)) > 1:
                self.roots_removed += 1
                relative[position] = (isinstance(item, str), pieces)
        return relative

    def _split(self, text: str) -> list[str]:
        return self._surely.split(text) if self._root in text else [text]

    @cached_property
    def _surely(self) -> re.Pattern[str]:
        return re.compile(_SURELY % re.escape(self._root))


def _serialise(items: list[Any]) -> bytes:
    try:
        return marshal.dumps(items, _MARSHAL_VERSION)
    except ValueError:  # An item has 2 GiB or more.
        import pickle

        pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=4)
        pickler.fast = True  # This turns off the memo, which would see identity.
        pickler.dump(items)
        return buffer.getvalue()


def _spellings(texts: Collection[str]) -> set[bytes]:
    """Return how texts appear in a str and in bytes, which differ for undecodable file names."""
    return {spell(text) for text in texts if text for spell in (_as_bytes, os.fsencode)}


def _as_bytes(scalar: object) -> bytes:
    if isinstance(scalar, str):
        return scalar.encode(errors="surrogatepass")
    return scalar if isinstance(scalar, bytes) else b""
