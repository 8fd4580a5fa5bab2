"""Private copies of files and folders for tasks. One that was left untouched serves again."""

import os
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from weakref import WeakKeyDictionary

from stepwell.filesystems.mirror import inside
from stepwell.fingerprint.files import signature
from stepwell.model.values import Value
from stepwell.store.encoding.paths import COPIES, relative_place, token_of
from stepwell.store.store import Store

# In a larger folder, a look at every file between two items of a map costs more than an item.
_FEW_ENTRIES = 500


class Copy:
    def __init__(self, store: Store, data: Value, path: Path, user: Path) -> None:
        try:
            store.materialise(store.values.expanded(data), path)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(
                missing_ok=True
            )
            raise
        self.path = path
        self.user = user  # the folder of the batch that has it, which goes when the batch ends
        self._stamps: dict[Path, object] = {}
        self._folders: list[Path] = []
        # With an old time on it, even an edit in the same clock tick changes the stamp.
        for each in [path, *path.rglob("*")] if path.is_dir() else [path]:
            status = each.stat()
            os.utime(each, (status.st_atime, status.st_mtime - 2))
            self._stamps[each] = signature(each.lstat())
            self._folders += [each] if each.is_dir() else []

    def is_intact(self, named: Iterable[str] = (), *, thorough: bool = True) -> bool:
        """Unless it is thorough, it looks only at the folders and `named` files of a large copy."""
        paths: Iterable[Path] = self._stamps
        if not thorough and len(self._stamps) > _FEW_ENTRIES:
            files = (self.path / name for name in named)
            paths = [*self._folders, *(each for each in files if each in self._stamps)]
        try:
            return all(signature(each.lstat()) == self._stamps[each] for each in paths)
        except OSError:
            return False


# By token, the copies of the data that plain paths lead into. Many batches may want the same.
_lasting: WeakKeyDictionary[Store, dict[str, list[Copy]]] = WeakKeyDictionary()
_lasting_lock = threading.Lock()


class Copies:
    """Those of one batch. Each lies under the names of the folders that the data lies in."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._top = folder / f"{COPIES}{os.urandom(4).hex()}"
        self._copies: dict[tuple[str, str], Copy] = {}
        self._locks: dict[tuple[str, str], threading.Lock] = {}
        self._lock = threading.Lock()
        # By task and path: how many of the task's trees are taken at that path, and below it.
        self._at: Counter[tuple[int, str]] = Counter()
        self._below: Counter[tuple[int, str]] = Counter()

    def take(self, data: Value, place: str, task: int, *, lasting: bool) -> Copy:
        key = place, token_of(data)
        with self._locks.setdefault(key, threading.Lock()):
            known = self._copies.get(key)
            if not (known and known.is_intact(thorough=not lasting)):
                if lasting:
                    known = self._borrow(data)
                else:
                    known = Copy(self._store, data, self._free_path(data, task), self._folder)
            self._copies[key] = known
            return known

    def _free_path(self, data: Value, task: int) -> Path:
        """A task's copies share one tree, as their originals do, unless they would meet there."""
        place = relative_place(data)
        folders = [(task, str(each)) for each in PurePosixPath(place).parents]
        with self._lock:
            tree = max(self._below[task, place], *(self._at[e] for e in (*folders, (task, place))))
            self._at[task, place] = tree + 1
            for each in folders:
                self._below[each] = max(self._below[each], tree + 1)
        return inside(self._top / f"{task}.{tree:06}", place)

    def _borrow(self, data: Value) -> Copy:
        with _lasting_lock:
            pool = _lasting.setdefault(self._store, defaultdict(list))[token_of(data)]
            free = (each for each in pool if each.user == self._folder or not each.user.exists())
            if copy := next(free, None):
                pool.remove(copy)
        if not (copy and copy.is_intact()):
            top = self._store.scratch / f"{COPIES}{os.urandom(4).hex()}" / "0"
            copy = Copy(self._store, data, inside(top, relative_place(data)), self._folder)
        with _lasting_lock:
            copy.user = self._folder
            pool.append(copy)
        return copy
