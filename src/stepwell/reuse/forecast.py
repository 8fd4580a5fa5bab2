"""This module foresees the project's files as the hits of a plan would leave them."""

from collections.abc import Collection, Iterable, Sequence

from blake3 import blake3

from stepwell.fingerprint.files import digest_bytes
from stepwell.model.errors import StepwellError
from stepwell.model.reads import ABSENT, UNKNOWN
from stepwell.model.records import StoredFile
from stepwell.observe import rehearsal
from stepwell.observe.hooks.paths import FOLDER, look
from stepwell.observe.scope import ancestors
from stepwell.reuse.current import CurrentState
from stepwell.reuse.kinds import ListingKind, PathKind, ReadKind
from stepwell.reuse.written import added_bytes


class Forecast:
    """A forecast keeps the changes that a plan's hits would make, since a plan makes none.

    Later steps of the plan check their reads against it, and so get the decisions that a run would
    give.
    """

    def __init__(self, current: CurrentState) -> None:
        self._root, self._store, self._machine = current.root, current.store, current.machine
        self._files: dict[str, StoredFile] = {}  # Hits will write or remove these.
        self._added: dict[str, list[StoredFile]] = {}  # After that they will append these.
        self._folders: set[str] = set()  # These will hold any of those files.
        # A run's import would have emptied or removed these, which the plan's has spared.
        self._imported: dict[str, bytes] = {}
        for path, data in rehearsal.spared.items():
            name = path.removeprefix(f"{current.root}/")
            self._imported[name] = data or b""
            begun = StoredFile(name, digest_bytes(data or b""), len(data or b""))
            self.add([StoredFile(name, removed=True) if data is None else begun])

    def add(self, changes: Iterable[StoredFile]) -> None:
        """Note the changes that one hit would make."""
        for file in changes:
            if file.appended:
                self._added.setdefault(file.path, []).append(file)
            else:
                self._files[file.path] = file
                self._added.pop(file.path, None)
            if not file.removed:
                self._folders.update(ancestors(file.path))

    def among(self, files: Sequence[StoredFile], changes: Sequence[StoredFile]) -> list[StoredFile]:
        """Return the further changes that a hit makes, since its paths won't be as they are now."""
        known = {change.path for change in changes}
        own = {file.path for file in files}
        trees = tuple(file.path + "/" for file in files if file.cleared)
        coming = [*self._files, *self._added] if trees else []
        doomed = [name for name in coming if name.startswith(trees) and name not in own]
        return [StoredFile(name, removed=True) for name in doomed] + [
            file
            for file in files
            if file.path not in known and not file.appended
            if file.path in self._files or file.path in self._added
        ]

    def state(self, kind: ReadKind, subject: str, outputs: Collection[str] = ()) -> str | None:
        """Return what a read would find, or None if that is what it finds now."""
        if not (self._files or self._added):
            return None
        if isinstance(kind, ListingKind):
            going = {name for name, file in self._files.items() if file.removed}
            coming = [name + "/" * self._files[name].folder for name in self._files.keys() - going]
            coming += [*self._added, *outputs]
            return self._machine.listing(*kind.split(subject), coming, going)
        if not isinstance(kind, PathKind):
            return None
        file = self._files.get(subject)
        if subject in self._added:
            file = self._assembled(subject, file)
        elif subject in self._folders:
            return FOLDER
        if file and (file.removed or file.folder):
            return ABSENT if file.removed else FOLDER
        return kind.foresee(file, self._machine) if file else None

    def _assembled(self, name: str, base: StoredFile | None) -> StoredFile:
        """Describe a file as it will be after all that hits append to it."""
        hasher, path, get = blake3(), self._root / name, self._store.objects.get
        try:
            if base is None:
                parts = [path.read_bytes()] if look(str(path)) else []
            elif base.removed or digest_bytes(self._imported.get(name, b"")) == base.digest:
                parts = [b"" if base.removed else self._imported.get(name, b"")]
            else:
                parts = [get(base.digest)]
            parts += (added_bytes(each, self._store) for each in self._added[name])
        except (OSError, StepwellError):
            return StoredFile(name, UNKNOWN)
        for part in parts:
            hasher.update(part)
        return StoredFile(name, hasher.hexdigest(), sum(map(len, parts)))
