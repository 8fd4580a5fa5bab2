"""These functions make step ids and folder names, and suggest names for mistyped ones."""

import os
import re
import sys
from collections.abc import Iterable

DEFAULT_STORE = ".stepwell"

_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]")
_MAX_NAME_BYTES = 150


def folder_name(name: str) -> str:
    """Change the name only as far as one path component requires."""
    safe = _UNSAFE.sub("_", name)
    if not safe.isascii():  # The locale's encoding may lack some of its letters.
        safe = os.fsdecode(safe.encode(sys.getfilesystemencoding(), "xmlcharrefreplace"))
    if len(encoded := safe.encode()) > _MAX_NAME_BYTES:
        from hashlib import blake2b

        # Long names often differ only at their ends.
        mark = f"~{blake2b(encoded, digest_size=8).hexdigest()}"
        return encoded[: _MAX_NAME_BYTES - len(mark)].decode(errors="ignore") + mark
    return safe if safe.strip(".") else "_" * max(len(safe), 1)


def _folded(name: str) -> str:
    """Give a form that is equal for names that some file system takes for the same."""
    if not name.isascii():
        from unicodedata import normalize

        name = normalize("NFD", normalize("NFD", name).casefold())
    return name.casefold().rstrip(". ")


def new_run_id() -> str:
    return os.urandom(6).hex()


class StepIds:
    """A source of ids for steps: `name`, `name-2` and so on.

    Each id names a folder, so they are distinct also on file systems that ignore case.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._calls: dict[str, int] = {}

    def reserve(self, ids: Iterable[str]) -> None:
        """Keep these ids from being handed out."""
        self._taken.update(map(_folded, ids))

    def next(self, name: str) -> str:
        base = folder_name(name)
        while True:
            count = self._calls[base] = self._calls.get(base, 0) + 1
            candidate = base if count == 1 else f"{base}-{count}"
            if _folded(candidate) not in self._taken:
                self._taken.add(_folded(candidate))
                return candidate


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Offer the nearest known name in a question, or return "" if none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(known), n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else ""


def suggest(name: str, known: Iterable[str], noun: str) -> str:
    """Write a hint that offers the nearest known name and lists the choices."""
    choices = list(dict.fromkeys(known))
    if not choices:
        return f"There are no {noun}."
    listed = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return f"{did_you_mean(name, choices)} The {noun} are: {listed}.".lstrip()


def count_of(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 file` and `1,200 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
