"""Which files a listing asks for. The rules are the same for folders and buckets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwell.filesystems import globs
from stepwell.filesystems.globs import ANY_FOLDERS, EVERYTHING, Glob
from stepwell.model.urls import scheme_of, without_credentials


class Position(NamedTuple):
    """How far a walk has come: what is left of each kind of glob at one file or folder."""

    wanted: frozenset[Glob]
    included: frozenset[Glob]
    excluded: frozenset[Glob]

    def enter(self, name: str) -> "Position | None":
        """The position in a subfolder, or None if nothing in it can match."""
        wanted, included, excluded = (globs.after(side, name) for side in self)
        if () in excluded or EVERYTHING in excluded:
            return None
        inside = Position(wanted - {()}, included - {()}, excluded)
        return inside if inside.wanted and inside.included else None

    def takes(self, relative: str) -> bool:
        """Whether the file at this path beneath the position matches."""
        *folders, name = relative.split("/")
        position = self
        for folder in folders:
            inside = position.enter(folder)
            if inside is None:
                return False
            position = inside
        return (
            () in globs.after(position.wanted, name)
            and () in globs.after(position.included, name)
            and () not in globs.after(position.excluded, name)
        )

    def only_subfolders(self) -> set[str] | None:
        """The subfolders to go on in, if the globs name them so that no listing is needed."""
        for side in (self.wanted, self.included):
            if all(len(glob) > 1 and globs.is_literal(glob[0]) for glob in side):
                return {glob[0] for glob in side}
        return None

    def stems(self) -> list[str]:
        """Every name that can match starts with exactly one of these."""
        wanted = _starts(self.wanted, self.included)
        included = _starts(self.included, self.wanted)
        both = {max(a, b) for a in wanted for b in included if max(a, b).startswith(min(a, b))}
        stems: list[str] = []
        for stem in sorted(both):
            if not stems or not stem.startswith(stems[-1]):
                stems.append(stem)
        return stems

    def is_unbounded(self) -> bool:
        """Whether a match may lie in any subfolder, so that going level by level saves nothing."""
        return (
            any(glob[0] == ANY_FOLDERS for glob in self.wanted)
            and any(glob[0] == ANY_FOLDERS for glob in self.included)
            and all(glob[0] == ANY_FOLDERS for glob in self.excluded)
        )


class Pattern:
    """A folder, and the files wanted beneath it.

    `where` is a glob, or a folder with all that it holds. With `literal` it has no wildcards.
    `include` and `exclude` are relative to the folder, with two exceptions for a glob that has no
    slash: it excludes that name at any depth, and where `where` has already picked the files
    with a wildcard, it includes them by name.
    """

    def __init__(
        self,
        where: str,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        *,
        literal: bool = False,
    ) -> None:
        self.where = where
        self.literal = literal
        self._include = [include] if isinstance(include, str) else list(include)
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        start = where if literal else _literal_start(where)
        self.prefix = without_credentials(start)
        self._split(len(where) if start == where else start.rfind("/") + 1)

    def matches(self, relative: str) -> bool:
        """Whether a file is wanted, by its path relative to `folder`."""
        return self.start.takes(relative)

    def settled(self, exists: Callable[[str], bool]) -> "Pattern":
        """The pattern with leading parts such as `run[1]` taken as names, where those exist."""
        pattern = self
        while pattern._glob:
            part, slash, _ = pattern._glob.partition("/")
            named = pattern.folder + part + slash
            if "*" in part or not (globs.is_literal(part) or exists(named)):
                break
            pattern = Pattern(self.where, self._include, self._exclude)
            pattern._split(len(named))
        return pattern

    @property
    def may_name_a_file(self) -> bool:
        """Whether `folder` may turn out to be a single file, which is then the whole listing."""
        return not self.literal and not self.folder.endswith("/") and not self._glob

    def _split(self, folder_length: int) -> None:
        self.folder, self._glob = self.where[:folder_length], self.where[folder_length:]
        included = [glob for text in self._include for glob in self._included_by(text)]
        self.start = Position(
            wanted=frozenset([globs.parse(self._glob)]),
            included=frozenset(included or [EVERYTHING]),
            excluded=frozenset(_at_any_depth(text) for text in self._exclude if text),
        )

    def _included_by(self, text: str) -> list[Glob]:
        glob = _at_any_depth(text) if self._glob else globs.parse(text)
        may_be_a_folder = "*" not in text
        return [glob, (*glob, *EVERYTHING)] if may_be_a_folder else [glob]


def _starts(side: frozenset[Glob], other_side: frozenset[Glob]) -> set[str]:
    """How the next name can start. If the other side goes no deeper, it has to be a file's."""
    if any(len(glob) > 1 for glob in other_side):
        return {globs.literal_start(glob[0]) for glob in side}
    return {globs.literal_start(glob[-1]) for glob in side if set(glob[:-1]) <= {ANY_FOLDERS}}


def _literal_start(where: str) -> str:
    # A bucket's name, with any keys before it, is never a glob.
    scheme = scheme_of(where)
    root_length = (where + "/").index("/", len(scheme) + 3) if scheme else 0
    parts = where[root_length:].split("/")
    for count, part in enumerate(parts):
        if not globs.is_literal(part):
            return where[:root_length] + "/".join([*parts[:count], globs.literal_start(part)])
    return where


def _at_any_depth(text: str) -> Glob:
    """A glob without a slash is about a name, wherever that lies."""
    glob = globs.parse(text)
    return glob if "/" in text.rstrip("/") else (ANY_FOLDERS, *glob)
