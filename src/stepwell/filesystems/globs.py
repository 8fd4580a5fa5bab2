"""Globs that are matched one name at a time, so that a walk knows where not to go."""

import fnmatch
import re
from collections.abc import Iterable

from stepwell.model.errors import UsageError

Glob = tuple[str, ...]
"""One part for each level of folders. The empty glob is what is left after a full match."""

ANY_FOLDERS = "**"
EVERYTHING: Glob = (ANY_FOLDERS, "*")

_WILDCARD = re.compile(r"[*?]|\[!?+.[^\]]*\]", re.DOTALL)


def parse(text: str) -> Glob:
    """Split a relative glob. It always ends in a part that matches a file's name."""
    parts: list[str] = []
    for part in text.split("/"):
        if part == "..":
            raise UsageError(
                f"The pattern {text!r} leads out of its folder with '..'.",
                "Put '..' in the folder's path, before the first wildcard.",
            )
        if part.startswith(ANY_FOLDERS) and part != ANY_FOLDERS:
            parts += [ANY_FOLDERS, part[1:]]  # `**.csv` is meant as `**/*.csv`
        elif part not in ("", "."):
            parts.append(part)
    if not parts or text.endswith("/"):
        return (*parts, *EVERYTHING)
    return (*parts, "*") if parts[-1] == ANY_FOLDERS else tuple(parts)


def literal_start(text: str) -> str:
    """All that comes before the first wildcard."""
    wildcard = _WILDCARD.search(text)
    return text[: wildcard.start()] if wildcard else text


def is_literal(part: str) -> bool:
    return _WILDCARD.search(part) is None


def after(globs: Iterable[Glob], name: str) -> frozenset[Glob]:
    """What is left of the globs to match beneath `name`."""
    left: set[Glob] = set()
    for glob in globs:
        while glob and glob[0] == ANY_FOLDERS:
            left.add(glob)
            glob = glob[1:]
        # A name with brackets matches itself, though as a glob it wouldn't.
        if glob and (glob[0] in ("*", name) or fnmatch.fnmatchcase(name, glob[0])):
            left.add(glob[1:])
    return frozenset(left)
