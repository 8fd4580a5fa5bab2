"""The monitor's answers to a task process that wants data.

A task gets a private copy of each stored or remote file, made when it first asks for it.
"""

import os
import re
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from stepwell.execute.messages import (
    FETCHED_FILE,
    JOURNAL_FILE,
    FetchRequest,
    frame,
    write_all,
)
from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.folder import FolderVolume
from stepwell.filesystems.paths import inside
from stepwell.fingerprint.files import digest_file, signature
from stepwell.model.debug import debug
from stepwell.model.errors import StepwellError, StorageError
from stepwell.model.reads import ABSENT, Read
from stepwell.model.sharing import Effects
from stepwell.model.urls import is_url, without_credentials
from stepwell.model.values import ARGUMENT, DIR, PATHS, Value
from stepwell.observe.hooks.journal import EventJournal, Op
from stepwell.observe.machine import Machine, matching
from stepwell.reuse.current import CurrentState
from stepwell.reuse.kinds import GlobListing, OutputFile, PathType, RemoteData
from stepwell.reuse.left_behind import LeftBehind, refuse
from stepwell.reuse.tasks import Task
from stepwell.store import trees
from stepwell.store.encoding.paths import COPIES, relative_place, token_of
from stepwell.store.store import Store

_FEW_FILES = 16
# In a larger folder, a look at every file between two items of a map costs more than an item.
_FEW_ENTRIES = 500
_IN_TREE = re.compile(rf".*/{COPIES}[0-9a-f]{{8}}/[^/]+/", re.DOTALL)
_LOOKS = (Op.READ, Op.STAT, Op.LSTAT, Op.LOOK)


def remote_value(store: Store, url: str, is_folder: bool) -> tuple[Value, Read]:
    """Return remote data that isn't an argument, and the read that stands for it."""
    remote = store.remote_files
    value = remote.folder(url) if is_folder else remote.files([url])[0]
    subject = without_credentials(url).removesuffix("/") + ("/" if is_folder else "")
    return value, RemoteData.read(subject, value.digest)


class InputFetcher:
    """Fetches data for the tasks of one batch, and remembers what each has got.

    A task process has no credentials and no client, so it asks its monitor.
    """

    def __init__(self, current: CurrentState, folder: Path, tasks: Sequence[Task]) -> None:
        self._folder = folder
        self._root = current.root
        self._neighbours = _NeighbourCheck(folder / JOURNAL_FILE, current.root, current.left_behind)
        self._store = current.store
        self._copies = _CopyMaker(current.store, folder)
        self._tasks = {task.index: task for task in tasks}
        # These are the copies that each task has got, by their places.
        self._given: dict[int, dict[str, PrivateCopy]] = defaultdict(dict)
        self._manifests: dict[str, Value] = {}
        # By task, these are the reads that its requests amount to, and the arguments it opened.
        self.reads: dict[int, list[Read]] = defaultdict(list)
        self.opened: dict[int, list[Value]] = defaultdict(list)
        self._data: dict[int, dict[str, Value]] = {}

    def answer(self, request: object, reply: int, others: Callable[[object], object]) -> None:
        """Answer in the background, so that output and time limits are still attended to.

        `others` answers the requests that aren't for data.
        """
        if isinstance(request, FetchRequest) and request.url:
            (self._folder / FETCHED_FILE).touch()
        threading.Thread(target=self._answer, args=(request, reply, others), daemon=True).start()

    def _answer(self, request: object, reply: int, others: Callable[[object], object]) -> None:
        try:
            answer = self._fetch(request) if isinstance(request, FetchRequest) else others(request)
        except StepwellError as error:
            answer = error
        except OSError as error:
            answer = StorageError(f"can't make a local copy: {error}", "Check the free space.")
        debug("a task's request is answered with a %s", type(answer).__name__)
        try:
            with suppress(BrokenPipeError):
                write_all(reply, frame(answer))
        finally:
            os.close(reply)

    def _fetch(self, request: FetchRequest) -> Path:
        wanted = without_credentials(request.url) or request.place
        debug("task %d waits for %s", request.task, wanted)
        if request.source:
            self.reads[request.task] += _publish(self._store, Path(request.source), request.url)
            return Path(request.source)
        if request.url:
            value, read = remote_value(self._store, request.url, request.is_folder)
            self.reads[request.task].append(read)
        else:
            value = self.data_of(request.task)[request.place]
            self.opened[request.task].append(value)
            if _is_of_the_project(value) and (
                path := _shipped_path(value, self._root, self._store)
            ):
                return path
        lasting = request.place.startswith("/") or self._is_common(request)
        copy = self._copies.take(value, request.place, request.task, lasting=lasting)
        self._given[request.task][request.place] = copy
        return copy.path

    def _is_common(self, request: FetchRequest) -> bool:
        """Tell whether all of a map's items get this data, and no copy that belongs beside it."""
        task = self._tasks[request.task]
        is_fixed = task.item is not None and request.place.partition("[")[0] in task.call.fixed
        others = (data for place, data in task.data().items() if place != request.place)
        return is_fixed and all(each.local_path for each in others)

    def check_neighbours(self, index: int) -> None:
        """Refuse a job's task that has missed something beside its private copies."""
        if given := self._given.get(index):
            data = self.data_of(index)
            copies = [(data[place], copy.path) for place, copy in given.items() if place]
            self.reads[index] += self._neighbours.check(copies)

    def data_of(self, index: int) -> dict[str, Value]:
        """Return a task's files and folders by place, and what its paths lead into by token."""
        if index not in self._data:
            task = self._tasks[index]
            values = (part for value in task.arguments.values() for part in value.walk())
            anchors = (each for part in values if part.codec == PATHS for each in part.parts[1:])
            self._data[index] = task.data() | {token_of(each): each for each in anchors}
        return self._data[index]

    def with_data(self, value: Value, task: Task, store: Callable[[Value], Value]) -> Value:
        """Return a task's value with the data that its paths lead into, once `store` stored it."""
        if not value.parts:
            return store(value)

        def anchored(part: Value) -> Value | None:
            if part.codec != PATHS:
                return None
            anchors = (self._anchor(each, task) for each in part.parts[1:])
            return replace(part, parts=[part.parts[0], *anchors])

        def compact(part: Value) -> Value | None:
            if part.codec != PATHS:
                return None
            return replace(part, parts=[part.parts[0], *map(self._compact, part.parts[1:])])

        return trees.rebuilt(store(trees.rebuilt(value, anchored, "")), compact, "")

    def _anchor(self, anchor: Value, task: Task) -> Value:
        if anchor.codec != ARGUMENT:
            return anchor
        data = self.data_of(task.index)[anchor.slot]
        given = self._given[task.index]
        copy = given.get(anchor.slot) or given.get(token_of(data))
        place = without_credentials(data.where)
        if copy and not copy.is_intact(anchor.keys, thorough=len(self._tasks) == 1):
            edited = Value.source(str(copy.path), copy.path.is_dir(), place=place)
            return edited if copy.path.exists() else data
        # A URL with credentials can't be stored, and the snapshot then stores the content.
        return replace(anchor, place=place, keys=[]) if data.url and place != data.url else data

    def _compact(self, data: Value) -> Value:
        """Store a large folder's list apart, as each of many items may have a path into it."""
        if data.codec != DIR or len(data.parts) <= _FEW_FILES:
            return data
        if data.digest not in self._manifests:
            self._manifests[data.digest] = self._store.values.manifest(data)
        manifest = self._manifests[data.digest]
        return replace(manifest, name=data.name, place=without_credentials(data.where))

    def with_edits(self, effects: Effects | None, task: Task) -> Effects | None:
        """Add to a task's effects the arguments whose private copies it has edited."""
        for place, copy in self._given.get(task.index, {}).items():
            names = (name for name in task.call.node.watched if _is_in(place, name, task))
            for name in names if place else ():
                if copy.path.exists() and not copy.is_intact((), thorough=len(self._tasks) == 1):
                    effects = effects or Effects()
                    effects.changed.setdefault(name, [])
        return effects


def _is_in(place: str, name: str, task: Task) -> bool:
    if not place.startswith("/"):
        return place.partition("[")[0] == name
    parts = task.arguments[name].walk() if name in task.arguments else ()
    return any(token_of(each) == place for p in parts if p.codec == PATHS for each in p.parts[1:])


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class PrivateCopy:
    """A copy of a file or folder for a task. It can serve again if it was left untouched."""

    def __init__(self, store: Store, data: Value, path: Path, user: Path) -> None:
        try:
            store.materialise(store.values.expanded(data), path)
        except BaseException:
            _remove(path)
            raise
        self.path = path
        self.user = user  # This is the folder of the batch that has it. It goes when that ends.
        self._stamps: dict[Path, object] = {}
        self._folders: list[Path] = []
        # With an old time on it, even an edit in the same clock tick changes the stamp.
        for each in [path, *path.rglob("*")] if path.is_dir() else [path]:
            status = each.stat()
            os.utime(each, (status.st_atime, status.st_mtime - 2))
            self._stamps[each] = signature(each.lstat())
            self._folders += [each] if each.is_dir() else []

    def is_intact(self, named: Iterable[str] = (), *, thorough: bool = True) -> bool:
        """Tell whether the copy is unchanged.

        Unless it is thorough, it looks only at the folders and the `named` files of a large copy.
        """
        paths: Iterable[Path] = self._stamps
        if not thorough and len(self._stamps) > _FEW_ENTRIES:
            files = (self.path / name for name in named)
            paths = [*self._folders, *(each for each in files if each in self._stamps)]
        try:
            return all(signature(each.lstat()) == self._stamps[each] for each in paths)
        except OSError:
            return False


# By token, these are the copies of the data that many tasks get. Batches share them in turn.
_lasting: WeakKeyDictionary[Store, dict[str, list["PrivateCopy"]]] = WeakKeyDictionary()
_lasting_lock = threading.Lock()


class _CopyMaker:
    """Makes the copies of one batch, each under the names of the folders that its data lies in."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._top = folder / f"{COPIES}{os.urandom(4).hex()}"
        self._copies: dict[tuple[str, str], PrivateCopy] = {}
        self._locks: dict[tuple[str, str], threading.Lock] = {}
        self._lock = threading.Lock()
        # By task and path, these count the task's trees that are taken at that path, and below it.
        self._at: Counter[tuple[int, str]] = Counter()
        self._below: Counter[tuple[int, str]] = Counter()

    def take(self, data: Value, place: str, task: int, *, lasting: bool) -> PrivateCopy:
        key = place, token_of(data)
        with self._locks.setdefault(key, threading.Lock()):
            known = self._copies.get(key)
            if not (known and known.is_intact(thorough=not place.startswith("/"))):
                if lasting:
                    known = self._borrow(data)
                else:
                    known = PrivateCopy(
                        self._store, data, self._free_path(data, task), self._folder
                    )
            self._copies[key] = known
            return known

    def _free_path(self, data: Value, task: int) -> Path:
        """Put a task's copies in one tree, like their originals, unless they would meet there."""
        place = relative_place(data)
        folders = [(task, str(each)) for each in PurePosixPath(place).parents]
        with self._lock:
            tree = max(self._below[task, place], *(self._at[e] for e in (*folders, (task, place))))
            self._at[task, place] = tree + 1
            for each in folders:
                self._below[each] = max(self._below[each], tree + 1)
        return inside(self._top / f"{task}.{tree:06}", place)

    def _borrow(self, data: Value) -> PrivateCopy:
        with _lasting_lock:
            pool = _lasting.setdefault(self._store, defaultdict(list))[token_of(data)]
            free = (each for each in pool if each.user == self._folder or not each.user.exists())
            if copy := next(free, None):
                pool.remove(copy)
        if not (copy and copy.is_intact()):
            if copy and copy.user != self._folder:  # Its batch has stored what it made of it.
                _remove(copy.path)
            top = self._store.scratch / f"{COPIES}{os.urandom(4).hex()}" / "0"
            copy = PrivateCopy(self._store, data, inside(top, relative_place(data)), self._folder)
        with _lasting_lock:
            copy.user = self._folder
            pool.append(copy)
        return copy


def _is_of_the_project(data: Value) -> bool:
    """Tell whether a job has got this data from its driver's project."""
    return bool(data.origin) and not (is_url(data.origin) or os.path.isabs(data.origin))


def _shipped_path(data: Value, root: Path, store: Store) -> Path | None:
    """Return where the job's copy of the project has this very data, if it does."""
    path, local = root / data.origin, store.local_files
    with suppress(StepwellError, OSError):
        if (local.folder if data.codec == DIR else local.file)(path).digest == data.digest:
            return path
    return None


class _NeighbourCheck:
    """Finds the paths that a job's tasks tried beside their private copies.

    A step may look for labels beside an image. Data that was shipped is read in place, as a local
    step reads it. Other data comes as a private copy, beside which there is nothing, and a task
    must not take that for the truth.
    """

    def __init__(self, journal: Path, root: Path, left_behind: LeftBehind) -> None:
        self._journal, self._root, self._left_behind = journal, root, left_behind
        self._offset = 0
        # For each tree of copies, these paths were tried. One that was listed has its pattern.
        self._tried: dict[str, set[tuple[str, str]]] = {}

    def check(self, copies: Iterable[tuple[Value, Path]]) -> list[Read]:
        """Refuse a task that has missed something, or return its reads of what nobody has."""
        paths = {str(path): data.origin for data, path in copies if _is_of_the_project(data)}
        trees = {path.removesuffix(end) for path, end in paths.items() if path.endswith(end)}
        if not trees:
            return []
        self._catch_up()
        inside = tuple(f"{path}/" for path in paths)
        missed: list[str] = []
        reads = []
        for tree in trees:
            for name, pattern in self._tried.get(tree, ()):
                if not f"{tree}{name}/".startswith(inside):
                    found = self._in_project(name, pattern)
                    missed += (each for each in found if not os.path.lexists(tree + each))
                    reads += [] if pattern else [PathType.read(name, ABSENT)]
        refuse("it", missed)
        return reads

    def _in_project(self, name: str, pattern: str) -> Iterator[str]:
        if not pattern:
            yield from self._left_behind.missed(PathType.name, name)
            yield from [name] if (self._root / name).exists() else []
            return
        yield from self._left_behind.missed(GlobListing.name, os.path.join(name, pattern))
        shipped = (each.name for each in (self._root / name).glob("[!.]*"))
        yield from (os.path.join(name, each) for each in matching(shipped, pattern))

    def _catch_up(self) -> None:
        patterns: dict[str, list[str]] = {}
        with closing(EventJournal(str(self._journal), private=True)) as journal:
            journal.skip(self._offset)
            self._offset = self._journal.stat().st_size  # An event may be taken twice.
            for op, path, detail in journal.read_new():
                if op == Op.MATCH:
                    patterns[path] = detail
                elif (op == Op.LIST or (op in _LOOKS and detail is None)) and (
                    found := _IN_TREE.match(path + "/")
                ):
                    wanted = patterns.pop(path, ["*"]) if op == Op.LIST else [""]
                    tried = self._tried.setdefault(found[0], set())
                    tried.update((path[found.end() :], each) for each in wanted)


def _publish(store: Store, folder: Path, where: str) -> list[Read]:
    """Copy a task's files to a bucket's prefix or an absolute path, and return reads of them.

    The files must stay there for the task to be reused.
    """

    def put(path: Path) -> Read:
        name = str(path.relative_to(folder))
        target = f"{where}/{name}"
        if not is_url(where):
            FolderVolume(Path(where)).upload(name, path)
            return OutputFile.read(target, Machine.digest_and_size(str(path)))
        content = digest_file(path)
        store.remote_files.upload(path, target, content)
        return OutputFile.read(without_credentials(target), content)

    return concurrently(put, sorted(path for path in folder.rglob("*") if path.is_file()))
