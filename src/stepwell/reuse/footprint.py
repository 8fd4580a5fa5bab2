"""This module turns the observation of a task into what it read and what it changed."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from stepwell.fingerprint.files import FileDigests
from stepwell.model.debug import debug, is_debugging
from stepwell.model.reads import ABSENT, UNKNOWN, Read, Uncheckable
from stepwell.model.records import StoredFile
from stepwell.observe.hooks.journal import Event, Op
from stepwell.observe.hooks.paths import UNLISTED, State, look, names_in
from stepwell.observe.machine import TICK_SECONDS, Machine, visible
from stepwell.observe.observation import Appended, Observation
from stepwell.observe.scope import PathScope
from stepwell.reuse.kinds import (
    FileContent,
    FolderListing,
    ListingKind,
    MachineKind,
    PathKind,
    Variable,
    kind_named,
)
from stepwell.reuse.untracked import Untracked

_NOTHING = Untracked()
_BLIND_APPENDS = frozenset({Op.APPEND, Op.TAPPED, Op.WROTE})


class Footprint(Struct):
    """A footprint says what one task read on its machine, and what it did to files there.

    Its paths are relative to the project's root if they lie inside it.
    """

    reads: list[Read] = []
    uncheckable: list[Uncheckable] = []
    written: list[str] = []  # The task created or replaced these regular files.
    made: list[str] = []  # It created these folders and symbolic links, or would have.
    changed: list[str] = []  # These changed after it read them, so its result can't be reused.
    appended: dict[str, Appended] = {}
    removed: list[str] = []
    cleared: list[str] = []  # It removed these folders whole, and may have made them again.
    wary: list[str] = []  # It looked for these outputs first, and didn't find them.
    consumed: list[str] = []  # Among `changed`, it changed or removed these itself.
    lost: list[str] = []  # It made these and didn't remove them, and yet they aren't there.
    # Only Python opened these inputs. Each has, for each opening, the calls that led to it.
    parsed: dict[str, list[list[Any]]] = {}
    # Children only ran these. Each has the first lines of the functions that none of them used.
    scripts: dict[str, list[int]] = {}


class FileState:
    """This records and checks the reads that lie on the machine, for which no task is needed.

    Threads may share it.
    """

    def __init__(
        self, root: Path, files: FileDigests, conceal: Callable[[str], str], own: Sequence[Path]
    ) -> None:
        self.machine = Machine(root, files, conceal, own)
        self._scope = self.machine.scope
        # This has the state and the digest of each file as an earlier step of the run left it.
        self._left: dict[str, tuple[State, str]] = {}

    def note_left(self, files: Iterable[StoredFile]) -> None:
        """Remember files that a step has just left, as a later step may read and then move one."""
        for file in files:
            path = self._scope.locate(file.path)
            if file.digest and not (file.link or file.appended):
                self._left[path] = look(path), file.digest
            else:
                self._left.pop(path, None)

    def state(self, kind: str, subject: str) -> str:
        """Return what a read of this kind would find now."""
        found = kind_named(kind)
        return found.look(subject, self.machine) if isinstance(found, MachineKind) else UNKNOWN

    def holds(self, read: Read) -> bool:
        """Tell whether a read would find the same state now."""
        return self.state(read.kind, read.subject) == read.state != UNKNOWN

    def footprint(self, observation: Observation, untracked: Untracked = _NOTHING) -> Footprint:
        """Work out a task's footprint, once its processes have ended or wait for another item."""
        footprint = self._of_paths(observation, untracked)
        reads = set(footprint.reads)
        uncheckable = {*footprint.uncheckable, *observation.uncheckable}
        variables = ((Variable.name, *each) for each in observation.env.items())
        for name, subject, found in (*variables, *observation.reads):
            if isinstance(kind := kind_named(name), MachineKind):
                reads.add(kind.read(subject, kind.describe(found, self.machine)))
            else:
                uncheckable.add(Uncheckable(name, subject))
        footprint.reads, footprint.uncheckable = sorted(reads), sorted(uncheckable)
        if is_debugging():
            _log(observation, footprint)
        return footprint

    def _of_paths(self, observation: Observation, untracked: Untracked) -> Footprint:
        name = self._scope.subject
        # Many brief items do no more than this, and are spared the resolver.
        if all(op in _BLIND_APPENDS for op, _, _ in observation.events):
            return Footprint(appended={name(p): spans for p, spans in observation.appended.items()})
        from stepwell.reuse.resolver import ReadResolver

        found = ReadResolver(observation, self.machine, self._left, untracked)
        return Footprint(
            [Read(read.kind, name(read.subject), read.state) for read in found.reads],
            [Uncheckable(each.kind, name(each.subject)) for each in found.uncheckable],
            written=sorted(map(name, found.written)),
            made=sorted(map(name, found.made)),
            changed=sorted(each for each in map(name, found.changed) if not untracked.covers(each)),
            appended={name(path): spans for path, spans in found.appended.items()},
            removed=sorted(map(name, found.removed)),
            cleared=sorted(map(name, found.cleared)),
            wary=sorted(map(name, found.wary)),
            consumed=sorted(map(name, found.consumed)),
            lost=sorted(map(name, found.lost)),
            parsed={name(path): calls for path, calls in found.parsed.items()},
            scripts={name(path): lines for path, lines in found.scripts.items()},
        )

    def changed_since(self, moment: float) -> Iterator[str]:
        """Search the project for files that were written by a program that nobody could watch."""
        for folder, folders, files in os.walk(self._scope.root):
            folders[:] = (name for name in folders if name + "/" not in UNLISTED)
            for path in (f"{folder}/{name}" for name in files):
                state = look(path, follow=False)
                is_new = state and state[3] >= (moment - TICK_SECONDS) * 1e9
                if is_new and not self._scope.ignores(path):
                    yield self._scope.subject(path)


def _log(observation: Observation, footprint: Footprint) -> None:
    """Say what the task did to each path, and what its footprint makes of that."""
    done: dict[str, dict[str, None]] = {}
    for op, path, _ in observation.events:
        done.setdefault(path, {})[op] = None
    for path, ops in done.items():
        debug("observed on %s: %s", path, ", ".join(ops))
    for read in footprint.reads:
        debug("counts as read: %s %s", read.kind, read.subject)
    for each in footprint.uncheckable:
        debug("counts as uncheckable: %s %s", each.kind, each.subject)
    for field in Footprint.__struct_fields__:
        if field not in ("reads", "uncheckable") and (paths := getattr(footprint, field)):
            debug("counts as %s: %s", field, ", ".join(paths))


class OwnChanges:
    """This tells which reads a task has outdated itself, as when it fills a cache.

    Such a read is no obstacle to going on from the task's checkpoint.
    """

    def __init__(self, events: list[Event], scope: PathScope) -> None:
        from stepwell.observe.history import Histories

        self._scope = scope
        self._histories = Histories(events)
        self._altered = {p for p, each in self._histories.items() if each.altered_at is not None}
        self._folders = set(map(os.path.dirname, self._altered))

    def may_explain(self, read: Read) -> bool:
        """Tell whether the task has written to the path or the folder that the read describes."""
        if not isinstance(kind_named(read.kind), ListingKind):
            return self.has_written(read)
        path = place_of(read, self._scope)
        return path in self._folders or path in self._altered

    def has_written(self, read: Read) -> bool:
        """Tell whether the read is of a path that the task has written."""
        is_of_a_path = isinstance(kind_named(read.kind), PathKind)
        return is_of_a_path and self._scope.locate(read.subject) in self._altered

    def consumed(self, changed: Iterable[str]) -> list[Read]:
        """Return reads, with no state, of those changed inputs that the task itself changed."""
        found = []
        for subject in changed:
            path = self._scope.locate(subject)
            if path in self._folders and os.path.isdir(path):
                found += [FolderListing.read(subject, "")] if self._explain_listings(path) else []
            elif path in self._altered:
                found.append(FileContent.read(subject, ""))
        return found

    def kind_to_check(self, read: Read) -> str:
        """Name the kind to check now. A new file's content matters if the task has read it back."""
        history = self._histories.get(self._scope.locate(read.subject))
        is_read_back = read.state == ABSENT and history and history.read_back
        return FileContent.name if is_read_back else read.kind

    def _explain_listings(self, folder: str) -> bool:
        history = self._histories.get(folder)
        now = visible(folder, names_in(folder) or (), self._scope)
        return all(
            f"{folder}/{name.rstrip('/')}" in self._altered
            for listing in (history.listings if history else ())
            for name in now ^ visible(folder, listing.names, self._scope)
        )


def place_of(read: Read, scope: PathScope) -> str:
    """Return the file or the folder whose change would outdate the read."""
    kind = kind_named(read.kind)
    return scope.locate(
        kind.split(read.subject)[0] if isinstance(kind, ListingKind) else read.subject
    )
