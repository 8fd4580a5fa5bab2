"""This module knows which files a shipped copy of the project lacks."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msgspec import Struct

from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.reads import ABSENT, Read
from stepwell.observe.machine import matching
from stepwell.observe.scope import ancestors
from stepwell.reuse.kinds import ListingKind, PathKind, Variable, kind_named

IGNORE_FILE = ".stepwellignore"
# The manifest travels with the project's files, in a folder that no listing shows.
MANIFEST = ".stepwell/left-behind.json"
_MOST_NAMED = 3
_STAYED = "stayed behind when the project was shipped"


class Manifest(Struct, omit_defaults=True):
    """The manifest names the files that stayed behind, relative to the project's root.

    The driver writes it into the copy that it ships, and `LeftBehind` reads it there.
    """

    files: list[str] = []
    unlisted: list[str] = []  # These folders have too many entries to name.
    links: list[str] = []  # These lead to large outside folders, which a target may well have.
    settings: dict[str, list[str]] = {}  # Each `.env` file sets these variables, besides secrets.
    loaded: dict[str, str] = {}  # The driver has each of these variables from that `.env` file.


class LeftBehind:
    """This tells whether a task in a shipped copy looked for something that stayed behind.

    Such a task would give another result than at home, so it fails. In the user's own project
    nothing has stayed behind, and the object is false.
    """

    def __init__(self, root: Path) -> None:
        self._root = os.path.realpath(root)
        path = root / MANIFEST
        manifest = serial.loads(path.read_bytes(), Manifest) if path.is_file() else Manifest()
        self._manifest = manifest
        dangling = (link for link in manifest.links if not (root / link).exists())
        self._unlisted = {*manifest.unlisted, *dangling}
        self._names: dict[str, set[str]] = defaultdict(set)
        for file in manifest.files:
            self._names[os.path.dirname(file)].add(os.path.basename(file))

    def __bool__(self) -> bool:
        return bool(self._names or self._unlisted)

    def missed(self, kind: str, subject: str) -> list[str]:
        """Name what a read would find in the user's project, and doesn't find here."""
        if not self:
            return []
        if kind == Variable.name:
            file = None if subject in os.environ else self._manifest.loaded.get(subject)
            return [f"{file} (for {subject})"] if file else []
        if not _is_listing(kind) and os.path.exists(os.path.join(self._root, subject)):
            return []
        return [each for each in self._reached(kind, subject) if self._is_lacking(each)]

    def check(
        self, reads: Iterable[Read], now: Callable[[str, str], str], cleared: Collection[str]
    ) -> None:
        """Raise if a task that has run missed something, even if it has since made that file."""
        missed: list[str] = []
        for read in reads:
            if not _is_listing(read.kind):
                ask = self.missed if read.kind == Variable.name else self._reached
                missed += ask(read.kind, read.subject) if read.state == ABSENT else ()
            elif all(folder not in cleared for folder in ancestors(read.subject + "/")):
                reached = self._reached(read.kind, read.subject)
                has_changed = reached and now(read.kind, read.subject) != read.state
                missed += reached if has_changed else filter(self._is_lacking, reached)
        refuse("it", missed)

    def explain(self, error: str) -> tuple[str, str]:
        """Return words and a remedy for an error of the import, whose reads aren't known."""
        names = [*self._manifest.files, *(folder + "/" for folder in self._unlisted)]
        names = [name for name in names if name in error] or names
        return (f"; {_some(names)} {_STAYED}", _remedy(names)) if names else ("", "")

    def _is_lacking(self, path: str) -> bool:
        return path.endswith("/") or not os.path.lexists(f"{self._root}/{path}")

    def _reached(self, kind: str, subject: str) -> list[str]:
        """Name the paths that stayed behind and that a read would have met."""
        known = kind_named(kind)
        if not isinstance(known, PathKind | ListingKind):
            return []
        where, pattern = known.split(subject) if isinstance(known, ListingKind) else (subject, "*")
        named = os.path.normpath(os.path.join(self._root, where))
        # A link may lead into an ignored folder, or out of the project.
        for path in dict.fromkeys([named, os.path.realpath(named)]):
            if (path + "/").startswith(self._root + "/") and (
                found := self._at(path[len(self._root) + 1 :], pattern, _is_listing(kind))
            ):
                return found
        return []

    def _at(self, path: str, pattern: str, is_listed: bool) -> list[str]:
        if unlisted := self._unlisted.intersection(ancestors(path + "/")):
            return [f"{min(unlisted)}/"]
        if is_listed:
            # Hidden files belong to tools, and most globs pass over them.
            names = (n for n in self._names.get(path, ()) if n[0] != "." or pattern[0] == ".")
            return [os.path.join(path, name) for name in sorted(matching(names, pattern))]
        if os.path.basename(path) not in self._names.get(os.path.dirname(path), ()):
            return []
        # A `.env` file isn't missed if the target sets its variables.
        wanted = self._manifest.settings.get(path)
        return [] if wanted is not None and all(name in os.environ for name in wanted) else [path]


def _is_listing(kind: str) -> bool:
    return isinstance(kind_named(kind), ListingKind)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def is_dotenv(name: str) -> bool:
    """Tell whether a file's name is that of a `.env` file."""
    return name.startswith(".env") or name.endswith(".env")


def shipping_rule(path: str) -> str:
    """Return the line of the ignore file that makes a path go with the project."""
    escaped = "".join(f"\\{each}" if each in "*?[]\\" else each for each in path)
    return f"!{escaped}"


def _remedy(names: list[str]) -> str:
    first = names[0].partition(" (for ")[0]
    if is_dotenv(os.path.basename(first)):
        return f"Give its variables to the target under `env`, or add `!{first}` to {IGNORE_FILE}."
    folder = os.path.commonpath([os.path.dirname(n) for n in names]) or os.path.dirname(first)
    rule = shipping_rule(f"{folder}/" if folder and len(names) > 1 else first)
    return (
        f"Pass data as sw.File or sw.Dir, or add `{rule}` to {IGNORE_FILE} to ship it. "
        "A step's own earlier output belongs in its output_dir."
    )


def refuse(who: str, missed: Iterable[str]) -> None:
    """Raise the error for the paths that were missed, if there are any."""
    if names := sorted(dict.fromkeys(missed), key=lambda name: is_dotenv(os.path.basename(name))):
        raise UsageError(f"{who} looked for {_some(names)}, which {_STAYED}", _remedy(names))
