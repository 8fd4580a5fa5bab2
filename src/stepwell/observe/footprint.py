"""Turns an observation into reads that can be checked again, and checks them."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from stepwell.fingerprint.files import FileDigests
from stepwell.model.reads import ABSENT, Read, Uncheckable
from stepwell.model.records import StoredFile
from stepwell.observe import states
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.paths import FOLDER, UNREADABLE, State, look, names_in
from stepwell.observe.observation import Appended, Observation
from stepwell.observe.scope import UNLISTED, Scope, ancestors
from stepwell.observe.variables import value_of

KINDS = frozenset(
    {"file", "listing", "glob", "path", "size", "link", "filled", "mode", "program", "env"}
)
_TICK_SECONDS = 0.02  # a file's times lag behind the clock by up to this much
_BLIND_APPENDS = frozenset({Op.APPEND, Op.TAPPED, Op.WROTE})


class Footprint(Struct):
    """Paths are relative to the project root if they lie inside it."""

    reads: list[Read] = []
    uncheckable: list[Uncheckable] = []
    written: list[str] = []  # regular files that it created or replaced
    made: list[str] = []  # folders and symbolic links that it created, or would have
    changed: list[str] = []  # after it read them, so its result can't be filed under them
    appended: dict[str, Appended] = {}
    removed: list[str] = []
    cleared: list[str] = []  # folders that it removed whole, and may have made again
    wary: list[str] = []  # outputs that it looked for first, and didn't find
    consumed: list[str] = []  # those of `changed` that it changed or removed itself
    lost: list[str] = []  # what it made and didn't remove, and yet isn't there


class FileState:
    """The files, programs and variables around a project. Safe to use from several threads."""

    def __init__(
        self, root: Path, files: FileDigests, conceal: Callable[[str], str], own: Sequence[Path]
    ) -> None:
        self._scope = Scope(root, own)
        self._files = files
        self._conceal = conceal
        self._known: dict[str, tuple[State, str]] = {}

    def note_left(self, files: Iterable[StoredFile]) -> None:
        """A step has just left these, and a later one may read one and then move or replace it."""
        for file in files:
            path = self._scope.locate(file.path)
            if file.digest and not (file.link or file.appended):
                self._known[path] = look(path), file.digest
            else:
                self._known.pop(path, None)

    def state(self, kind: str, subject: str) -> str:
        """What a read of this would find now."""
        try:
            return self._state(kind, subject, self._scope.locate(subject))
        except (OSError, ValueError):
            return UNREADABLE

    def holds(self, read: Read, outputs: Collection[str] = ()) -> bool:
        """Whether a read holds now, or will once the record's `outputs` have been put back.

        A step may list a folder after writing to it, and a fresh checkout lacks those files.
        """
        if self.state(read.kind, read.subject) == read.state:
            return True
        if read.kind not in ("listing", "glob") or not outputs:
            return False
        return self.listing(read.kind, read.subject, outputs) == read.state

    def listing(
        self, kind: str, subject: str, coming: Collection[str], going: Collection[str] = ()
    ) -> str:
        """What a listing would find once some trees have been removed, and some files put back."""
        locate = self._scope.locate
        gone = frozenset(map(locate, going))
        return self._listing(kind, locate(subject), [*map(locate, coming)], gone)

    def settle(self, observation: Observation) -> Footprint:
        """Call this once the step's processes have ended, or while its process awaits an item."""
        footprint = Footprint(
            [Read("env", name, self._hide(value)) for name, value in observation.env.items()],
            observation.uncheckable,
        )
        name = self._scope.subject
        if all(op in _BLIND_APPENDS for op, _, _ in observation.events):  # as many brief items do
            footprint.appended = {name(path): spans for path, spans in observation.appended.items()}
            return footprint
        from stepwell.observe.resolving import ReadResolver

        found = ReadResolver(observation, self._scope, self._files, self._known)
        reads = {Read(read.kind, name(read.subject), read.state) for read in found.reads}
        unsure = {Uncheckable(each.kind, name(each.subject)) for each in found.uncheckable}
        return Footprint(
            sorted(reads.union(footprint.reads)),
            sorted(unsure.union(footprint.uncheckable)),
            written=sorted(map(name, found.written)),
            made=sorted(map(name, found.made)),
            changed=sorted(map(name, found.changed)),
            appended={name(path): spans for path, spans in found.appended.items()},
            removed=sorted(map(name, found.removed)),
            cleared=sorted(map(name, found.cleared)),
            wary=sorted(map(name, found.wary)),
            consumed=sorted(map(name, found.consumed)),
            lost=sorted(map(name, found.lost)),
        )

    def changed_since(self, moment: float) -> Iterator[str]:
        """Search the project for files that were written by a program that nobody could watch."""
        for folder, folders, files in os.walk(self._scope.root):
            folders[:] = (name for name in folders if name + "/" not in UNLISTED)
            for path in (f"{folder}/{name}" for name in files):
                state = look(path, follow=False)
                is_new = state and state[3] >= (moment - _TICK_SECONDS) * 1e9
                if is_new and not self._scope.ignores(path):
                    yield self._scope.subject(path)

    def _hide(self, value: str | None) -> str:
        return ABSENT if value is None else self._conceal(value)

    def _state(self, kind: str, subject: str, path: str) -> str:
        match kind:
            case "file":
                return states.content_state(path, self._files)
            case "listing" | "glob":
                return self._listing(kind, path)
            case "path":
                return states.kind_of(look(path))
            case "size":
                return states.size_of(look(path))
            case "link":
                return states.link_state(path, self._scope)
            case "filled":
                return states.fill_of(look(path))
            case "mode":
                return states.mode_state(path)
            case "program":
                found = states.find_program(subject, os.get_exec_path())
                return states.program_state(found, self._files)
            case "env":
                return self._hide(value_of(subject, os.environ))
        return UNREADABLE

    def _listing(
        self, kind: str, path: str, restored: Sequence[str] = (), gone: frozenset[str] = frozenset()
    ) -> str:
        folder, pattern = os.path.split(path) if kind == "glob" else (path, "*")
        names = names_in(folder)
        is_gone = bool(gone) and not gone.isdisjoint([folder, *ancestors(folder)])
        if gone and names is not None:
            names = (
                None if is_gone else [n for n in names if f"{folder}/{n.rstrip('/')}" not in gone]
            )
        if names is None and not any((each + "/").startswith(folder + "/") for each in restored):
            found = ABSENT if is_gone else states.kind_of(look(folder))
            return UNREADABLE if found == FOLDER else found
        # Whatever holds another output is a folder.
        inside = [each[len(folder) + 1 :] for each in restored if each.startswith(folder + "/")]
        coming = {"".join(each.partition("/")[:2]) for each in inside if each}
        known = {*(names or ()), *coming}
        known -= {name for name in coming if name + "/" in known}
        shown = states.visible(folder, known, self._scope)
        return states.listing_state(states.matching(shown, pattern))
