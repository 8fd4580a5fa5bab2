"""This module stores the files of a run's code, so that it can be rebuilt and its values loaded.

Those are the files that differ from the commit, and the modules that the steps can reach with what
lies beside them. Data isn't code, and secrets stay behind.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from stepwell.config.settings import is_marked
from stepwell.fingerprint.code.sources import loaded_sources, read_source
from stepwell.fingerprint.files import digest_bytes, digest_of, is_settled, signature
from stepwell.loading.program import Program
from stepwell.model import serial
from stepwell.model.records import Snapshot, StoredFile
from stepwell.model.secrecy import blank_file, holds_secrets, secret_values
from stepwell.reuse.kinds import FileContent, Variable
from stepwell.reuse.written import is_private
from stepwell.runner.git import Repository
from stepwell.store.snapshots import SNAPSHOT_MEMO
from stepwell.store.store import Store

_CODE = (
    r"(?i).*\.(py[ix]?|pxd|sh|bash|sql|r|jl|scala|java|rs|go|c|cc|cpp|cu|cuh|h|hpp|[jt]s|mk|j2"
    r"|jinja\d?|proto)|(gnu)?makefile|(docker|snake|just)file.*"
)
# These may just as well be data, which a folder of many of them is taken for.
_SETTINGS = (
    r"(?i).*\.(ya?ml|toml|ini|cfg|conf|json|jsonnet|gin|lock)|(requirements|constraints).*\.(txt|in)"
    r"|\.(gitignore|stepwellignore|python-version)"
)
_MOST_SETTINGS_IN_FOLDER = 50
_MOST_ENTRIES_OF_FOLDER, _MOST_ENTRIES = 2000, 20_000
_LARGEST_NEIGHBOUR, _LARGEST, _MOST_BYTES = 1 << 20, 8 << 20, 64 << 20
_NOT_THE_PROJECTS = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_TOKEN = rb"""(?<=["'])(?=[^"'\d]*\d)(?=[^"'A-Za-z]*[A-Za-z])[\w+/=-]{12,}+(?=["'])"""


class SnapshotTaker:
    """This finds the files of one run's code, and stores them unless the last run has."""

    def __init__(
        self,
        store: Store,
        program: Program,
        repository: Repository | None,
        given: str,
        more: Iterable[str] = (),
    ) -> None:
        """`given` names the file of the run's parameters, if it has one. `more` are modules."""
        self._store, self._program, self._repository = store, program, repository
        self._top = repository.top if repository else program.root
        self._budget = _MOST_ENTRIES
        self._passed_over: list[str] = []  # These stand for files that are too many to store.
        self._closed = {str(each) for each in store.own}
        modules = [path for path in (*program.sources(), *more) if os.path.isfile(path)]
        reads = [read for each in program.import_reads.values() for read in each]
        opened = (program.root / subject for _, kind, subject in reads if kind == FileContent.name)
        opened_inside = (str(path) for path in opened if path.is_relative_to(self._top))
        self._modules = self._relative(modules)
        self._used = self._relative([*modules, *filter(os.path.isfile, opened_inside)])
        self._given = self._relative([str(program.root / given)] if given[:1] not in "/" else [])
        self._beside = self._relative(self._neighbours({os.path.dirname(e) for e in modules}))
        self._import_path = self._relative(_import_path(modules), is_sorted=False)
        self._tracked = {*repository.changed} if repository else set()
        self.changed = sorted(self._changed())

    def take(self, began: float) -> str:
        """Return the snapshot's object. The run has loaded no file before it `began`."""
        wanted = *self._used, *self.changed, *self._given, *self._beside
        states = {path: self._state(path) for path in wanted}
        found = [(path, each and signature(each)) for path, each in states.items()]
        key = digest_of(found, [*self._used], self.changed, [*self._import_path], self._store.salt)
        is_calm = all(is_settled(e.st_ctime_ns, int(began * 1e9)) for e in states.values() if e)
        memo, objects = self._store.local / SNAPSHOT_MEMO, self._store.objects
        with suppress(OSError, ValueError):
            known, digest, size = memo.read_text().split()
            if is_calm and known == key and not objects.faults({digest: int(size)}):
                return digest
        digest = objects.put(data := serial.dumps(self._stored(states)))
        with suppress(OSError):
            memo.write_text(f"{key} {digest} {len(data)}" if is_calm else "")
        return digest

    def extended(self, earlier: Snapshot) -> Snapshot:
        """Add to a snapshot the modules that steps have imported since, by computed names."""
        known = {*(file.path for file in earlier.files), *earlier.left_out}
        new = self._stored(
            {e: self._state(e) for e in (*self._used, *self._beside) if e not in known}
        )
        return replace(
            earlier,
            files=earlier.files + new.files,
            used=sorted({*earlier.used, *new.used}),
            blanked=earlier.blanked + new.blanked,
            left_out=sorted({*earlier.left_out, *new.left_out}),
            import_path=[*dict.fromkeys(earlier.import_path + new.import_path)],
        )

    def _state(self, path: str) -> os.stat_result | None:
        with suppress(OSError):
            return os.stat(self._top / path, follow_symlinks=path in self._used)
        return None

    def _stored(self, states: dict[str, os.stat_result | None]) -> Snapshot:
        snapshot = Snapshot(changed=[*self.changed], used=[*self._used])
        snapshot.import_path = [*self._import_path]
        snapshot.left_out = [*self._relative(self._passed_over)]
        snapshot.variables = {
            module: names
            for module, reads in self._program.import_reads.items()
            if (names := sorted({subject for _, kind, subject in reads if kind == Variable.name}))
        }
        wanted = {*self._used, *self.changed, *self._given}
        room, secrets = _MOST_BYTES, secret_values()
        contents: list[bytes] = []
        for path, state in states.items():
            if state is None:
                snapshot.files += [StoredFile(path, removed=True)] if path in wanted else []
            elif stat.S_ISLNK(state.st_mode):
                snapshot.files.append(StoredFile(path, link=os.readlink(self._top / path)))
            elif (data := self._read(path, state, room, path in wanted)) is None:
                snapshot.left_out.append(path)
            else:
                if (text := self._blanked(path, data, secrets)) != data:
                    snapshot.blanked.append(path)
                if path in self._modules and self._has_moved_on(path, data):
                    snapshot.changed.append(path)
                contents.append(text)
                room -= len(text)
                is_program = bool(state.st_mode & stat.S_IXUSR)
                snapshot.files.append(StoredFile(path, digest_bytes(text), len(text), is_program))
        objects = self._store.objects
        lacking = objects.faults({each.digest: each.size for each in snapshot.files if each.digest})
        objects.each(objects.put, [each for each in contents if digest_bytes(each) in lacking])
        return snapshot

    def _read(self, path: str, state: os.stat_result, room: int, is_wanted: bool) -> bytes | None:
        """Read a file as the run has it, or return None if it has to stay behind."""
        file = Path(os.path.normpath(self._top / path))
        most = min(room, _LARGEST if is_wanted else _LARGEST_NEIGHBOUR)
        with suppress(OSError):
            if not stat.S_ISREG(state.st_mode) or state.st_size > most:
                return None
            if path in self._modules:
                return read_source(str(file)) if str(file) in self._pinned else file.read_bytes()
            return None if self._may_be_secret(path, file, state) else file.read_bytes()
        return None

    def _may_be_secret(self, path: str, file: Path, state: os.stat_result) -> bool:
        from stepwell.jobs.ignore import holds_credentials

        base = self._top if file.is_relative_to(self._top) else file.parent
        if is_private(state) or holds_secrets(file) or holds_credentials(file, base):
            return True
        return path not in self._tracked and self._is_ignored(file)

    def _blanked(self, path: str, data: bytes, secrets: list[str]) -> bytes:
        tokens = re.findall(_TOKEN, data) if path in self._modules else []
        if tokens and path not in self._tracked and self._is_ignored(self._top / path):
            # Such a module is either generated, or kept out of git for what it holds.
            secrets = [*secrets, *(each.decode() for each in tokens)]
        return blank_file(os.path.basename(path), data, secrets)

    @cached_property
    def _is_ignored(self) -> Callable[[Path], bool]:
        from stepwell.jobs.ignore import ignored_in

        return ignored_in(self._top)

    @cached_property
    def _pinned(self) -> Collection[str]:
        return loaded_sources()

    def _has_moved_on(self, path: str, loaded: bytes) -> bool:
        """Tell whether a module has been edited since the run has loaded it."""
        with suppress(OSError):
            return (self._top / path).read_bytes() != loaded
        return True

    def _changed(self) -> Iterator[str]:
        """Yield the tracked files that differ from the commit, and the untracked sources."""
        root, repository = self._program.root, self._repository
        if repository is None:
            # An unmarked folder may be anybody's home, so only its packages are entered.
            yield from self._relative(self._walk(str(root), is_whole=is_marked(root)))
            return
        yield from repository.changed
        inside = "" if root == self._top else f"{root.relative_to(self._top)}/"
        by_folder: dict[str, list[str]] = {}
        found: list[str] = []
        for path in repository.untracked:
            if path.endswith("/") and (path.startswith(inside) or inside.startswith(path)):
                found += self._walk(str(self._top / max(path, inside, key=len)), is_whole=True)
            elif path.startswith(inside) and not path.endswith("/"):
                by_folder.setdefault(os.path.dirname(path), []).append(path)
        yield from (path for paths in by_folder.values() for path in self._sources_among(paths))
        listed = [*self._relative(found)]
        yield from set(listed) - repository.ignored(listed)

    def _walk(self, top: str, *, is_whole: bool) -> Iterator[str]:
        """Yield the sources in a folder and below it, without looking far into data."""
        folders = [top]
        for folder in folders:
            entries = self._entries(folder)
            is_environment = not _ENVIRONMENT_MARKERS.isdisjoint(e.name for e in entries)
            if folder == str(self._program.root) or not is_environment:
                yield from self._sources_among([each.path for each in entries if each.is_file()])
                folders += (e.path for e in entries if self._may_enter(e, is_whole))

    def _may_enter(self, entry: os.DirEntry[str], is_whole: bool) -> bool:
        if not entry.is_dir(follow_symlinks=False) or entry.path in self._closed:
            return False
        if entry.name[0] == "." or entry.name in _NOT_THE_PROJECTS:
            return False
        return is_whole or entry.name == "src" or _is_package(entry.path)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, min(self._budget, _MOST_ENTRIES_OF_FOLDER)))
            self._budget -= len(entries)
            self._passed_over += [f"{folder}/*"] if next(listing, None) else []
            return entries
        return []

    def _neighbours(self, folders: Iterable[str]) -> Iterator[str]:
        """Yield what lies beside the modules, as they may import or open that on their own."""
        for folder in sorted(folders):
            if _is_package(folder) or Path(folder).is_relative_to(self._program.root):
                files = [e.path for e in self._entries(folder) if e.name[0] != "." and e.is_file()]
                others = [path for path in files if not path.endswith(".py")]
                has_few = _is_package(folder) and len(others) <= _MOST_SETTINGS_IN_FOLDER
                self._passed_over += [f"{folder}/*"] * (_is_package(folder) and not has_few)
                yield from files if has_few else {*files}.difference(others)

    def _relative(self, paths: Iterable[str], *, is_sorted: bool = True) -> dict[str, None]:
        start = os.path.join(self._top, "")
        found = (
            e[len(start) :] if e.startswith(start) else os.path.relpath(e, start) for e in paths
        )
        return dict.fromkeys(sorted(found) if is_sorted else found)

    def _sources_among(self, files: list[str]) -> list[str]:
        """Pick the sources among the files of one folder."""
        code = [path for path in files if re.fullmatch(_CODE, os.path.basename(path))]
        settings = [path for path in files if re.fullmatch(_SETTINGS, os.path.basename(path))]
        if len(settings) <= _MOST_SETTINGS_IN_FOLDER:
            return code + settings
        self._passed_over.append(f"{os.path.dirname(self._top / settings[0])}/*")
        return code


def _is_package(folder: str) -> bool:
    return os.path.exists(f"{folder}/__init__.py")


def _import_path(modules: Collection[str]) -> Iterator[str]:
    """Yield the folders from which these modules were imported, in the order of the search."""
    folders = {os.path.dirname(path) for path in modules}
    for entry in map(os.path.abspath, sys.path):
        if any(f"{folder}/".startswith(f"{entry}/") for folder in folders):
            yield entry
    for folder in sorted(filter(_is_package, folders)):  # An editable install has its own finder.
        while _is_package(folder):
            folder = os.path.dirname(folder)
        yield folder
