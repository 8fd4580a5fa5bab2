"""A pattern says which files a listing asks for. This module also lists those of this machine.

The rules are the same for folders and buckets. Globs are matched one name at a time with `fnmatch`,
so that a walk knows which folders and key prefixes it can leave out. Glob libraries match whole
paths, and can't tell that.
"""

import errno
import fnmatch
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stepwell.filesystems.paths import local_path
from stepwell.model.errors import StorageError, UsageError
from stepwell.model.urls import scheme_of, without_credentials

Glob = tuple[str, ...]
"""A glob has one part for each level of folders. A full match leaves the empty glob."""

_ANY_FOLDERS = "**"
_EVERYTHING: Glob = (_ANY_FOLDERS, "*")

_WILDCARD = re.compile(r"[*?]|\[!?+.[^\]]*\]", re.DOTALL)

_FolderId = tuple[int, int]


class WalkPosition(NamedTuple):
    """A walk's position is what is left to match of each kind of glob, at one folder."""

    wanted: frozenset[Glob]
    included: frozenset[Glob]
    excluded: frozenset[Glob]

    def enter(self, name: str) -> "WalkPosition | None":
        """Give the position in a subfolder, or None if nothing in it can match."""
        wanted, included, excluded = (_after(side, name) for side in self)
        if () in excluded or _EVERYTHING in excluded:
            return None
        inside = WalkPosition(wanted - {()}, included - {()}, excluded)
        return inside if inside.wanted and inside.included else None

    def takes(self, relative: str) -> bool:
        """Tell whether the file at this path beneath the position matches."""
        *folders, name = relative.split("/")
        position = self
        for folder in folders:
            inside = position.enter(folder)
            if inside is None:
                return False
            position = inside
        return (
            () in _after(position.wanted, name)
            and () in _after(position.included, name)
            and () not in _after(position.excluded, name)
        )

    def only_subfolders(self) -> set[str] | None:
        """Give the subfolders to enter, if the globs name them so that no listing is needed."""
        for side in (self.wanted, self.included):
            if all(len(glob) > 1 and _is_literal(glob[0]) for glob in side):
                return {glob[0] for glob in side}
        return None

    def stems(self) -> list[str]:
        """Give prefixes such that every name that can match starts with exactly one of them."""
        wanted = _starts(self.wanted, self.included)
        included = _starts(self.included, self.wanted)
        both = {max(a, b) for a in wanted for b in included if max(a, b).startswith(min(a, b))}
        stems: list[str] = []
        for stem in sorted(both):
            if not stems or not stem.startswith(stems[-1]):
                stems.append(stem)
        return stems

    def is_unbounded(self) -> bool:
        """Tell whether a match may lie in any subfolder, so that one deep listing is best."""
        return (
            any(glob[0] == _ANY_FOLDERS for glob in self.wanted)
            and any(glob[0] == _ANY_FOLDERS for glob in self.included)
            and all(glob[0] == _ANY_FOLDERS for glob in self.excluded)
        )


class Pattern:
    """A pattern is a folder, and the rules for the files that are wanted beneath it.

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
        """Tell whether a file is wanted, by its path relative to `folder`."""
        return self.start.takes(relative)

    def resolved(self, exists: Callable[[str], bool]) -> "Pattern":
        """Give the pattern with leading parts such as `run[1]` taken as names, if those exist."""
        pattern = self
        while pattern._glob:
            part, slash, _ = pattern._glob.partition("/")
            named = pattern.folder + part + slash
            if "*" in part or not (_is_literal(part) or exists(named)):
                break
            pattern = Pattern(self.where, self._include, self._exclude)
            pattern._split(len(named))
        return pattern

    @property
    def may_name_a_file(self) -> bool:
        """Tell whether `folder` may turn out to be one file, which is then the whole listing."""
        return not self.literal and not self.folder.endswith("/") and not self._glob

    def _split(self, folder_length: int) -> None:
        self.folder, self._glob = self.where[:folder_length], self.where[folder_length:]
        included = [glob for text in self._include for glob in self._included_by(text)]
        self.start = WalkPosition(
            wanted=frozenset([_parse_glob(self._glob)]),
            included=frozenset(included or [_EVERYTHING]),
            excluded=frozenset(_at_any_depth(text) for text in self._exclude if text),
        )

    def _included_by(self, text: str) -> list[Glob]:
        glob = _at_any_depth(text) if self._glob else _parse_glob(text)
        may_be_a_folder = "*" not in text
        return [glob, (*glob, *_EVERYTHING)] if may_be_a_folder else [glob]


def _starts(side: frozenset[Glob], other_side: frozenset[Glob]) -> set[str]:
    """Say how the next name can start. If the other side goes no deeper, it is a file's name."""
    if any(len(glob) > 1 for glob in other_side):
        return {_before_wildcard(glob[0]) for glob in side}
    return {_before_wildcard(glob[-1]) for glob in side if set(glob[:-1]) <= {_ANY_FOLDERS}}


def _literal_start(where: str) -> str:
    # A bucket's name, with any keys before it, is never a glob.
    scheme = scheme_of(where)
    root_length = (where + "/").index("/", len(scheme) + 3) if scheme else 0
    parts = where[root_length:].split("/")
    for count, part in enumerate(parts):
        if not _is_literal(part):
            return where[:root_length] + "/".join([*parts[:count], _before_wildcard(part)])
    return where


def _at_any_depth(text: str) -> Glob:
    """Parse a glob. One without a slash matches a name at any depth."""
    glob = _parse_glob(text)
    return glob if "/" in text.rstrip("/") else (_ANY_FOLDERS, *glob)


def _parse_glob(text: str) -> Glob:
    """Split a relative glob. It always ends in a part that matches a file's name."""
    parts: list[str] = []
    for part in text.split("/"):
        if part == "..":
            raise UsageError(
                f"The pattern {text!r} leads out of its folder with '..'.",
                "Put '..' in the folder's path, before the first wildcard.",
            )
        if part.startswith(_ANY_FOLDERS) and part != _ANY_FOLDERS:
            parts += [_ANY_FOLDERS, part[1:]]  # `**.csv` is meant as `**/*.csv`.
        elif part not in ("", "."):
            parts.append(part)
    if not parts or text.endswith("/"):
        return (*parts, *_EVERYTHING)
    return (*parts, "*") if parts[-1] == _ANY_FOLDERS else tuple(parts)


def _before_wildcard(text: str) -> str:
    """Give all that comes before the first wildcard."""
    wildcard = _WILDCARD.search(text)
    return text[: wildcard.start()] if wildcard else text


def _is_literal(part: str) -> bool:
    return _WILDCARD.search(part) is None


def _after(globs: Iterable[Glob], name: str) -> frozenset[Glob]:
    """Give what is left of the globs to match beneath `name`."""
    left: set[Glob] = set()
    for glob in globs:
        while glob and glob[0] == _ANY_FOLDERS:
            left.add(glob)
            glob = glob[1:]
        # A name with brackets matches itself, though as a glob it wouldn't.
        if glob and (glob[0] in ("*", name) or fnmatch.fnmatchcase(name, glob[0])):
            left.add(glob[1:])
    return frozenset(left)


def list_local(pattern: Pattern, base: Path, skip: Collection[Path] = ()) -> list[Path]:
    """List the matching files' absolute paths in a bucket's order, without the `skip` folders."""
    pattern, folder = local_folder(pattern, base)
    with _listing_errors():
        if folder.is_file():
            return [folder] if pattern.matches(folder.name) else []
        closed = set(filter(None, map(_folder_id, [folder, *skip])))
        found = sorted(_walk(str(folder), pattern.start, closed), key=os.fsencode)
    return [path for path in map(Path, found) if path not in skip]


def select_local(
    folder: Path, starts: Sequence[str], wanted: Callable[[str], object]
) -> dict[str, Path]:
    """Find the wanted files whose relative paths have one of the starts, keyed by those paths."""
    local_folder(Pattern(str(folder), literal=True), folder)
    top = folder / os.path.commonprefix([*starts]).rpartition("/")[0]  # noqa: RUF071
    paths = list_local(Pattern(str(top), literal=True), folder) if top.is_dir() else []
    named = ((str(path.relative_to(folder)), path) for path in paths)
    return {name: path for name, path in named if name.startswith((*starts,)) and wanted(name)}


def local_folder(pattern: Pattern, base: Path) -> tuple[Pattern, Path]:
    """Resolve the pattern on this disk, and give the folder it starts from or the file it names."""
    pattern = pattern.resolved(lambda where: os.path.exists(local_path(where, base)))
    folder = local_path(pattern.folder, base)
    with _listing_errors():
        if _folder_id(folder) or (pattern.may_name_a_file and folder.is_file()):
            return pattern, folder
    raise UsageError(
        f"{folder} isn't a folder." if os.path.exists(folder) else f"There is no folder {folder}.",
        f"Check the path {pattern.where!r}. A relative one starts at {base}.",
    )


@contextmanager
def _listing_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Can't list {error.filename}: {error.strerror}.",
            "Make it readable, or leave it out with exclude=.",
        ) from error


def _walk(top: str, start: WalkPosition, closed: set[_FolderId]) -> Iterator[str]:
    # A folder is closed to the walk beneath itself, which is what ends a loop of links.
    pending = [(top, start, closed)]
    while pending:
        folder, position, closed = pending.pop()
        names = position.only_subfolders()
        if names is None:
            files, names = _entries(folder)
            yield from (os.path.join(folder, name) for name in files if position.takes(name))
        for name in names:
            path = os.path.join(folder, name)
            inside = position.enter(name)
            if inside and (identity := _folder_id(path)) and identity not in closed:
                pending.append((path, inside, closed | {identity}))


def _entries(folder: str) -> tuple[list[str], set[str]]:
    """List the names of files and of subfolders. Broken links, pipes and sockets are neither."""
    files, folders = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and not os.path.exists(entry):
                continue
            if entry.is_file():
                files.append(entry.name)
            elif entry.is_dir():
                folders.add(entry.name)
    return files, folders


def _folder_id(path: str | Path) -> _FolderId | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None
