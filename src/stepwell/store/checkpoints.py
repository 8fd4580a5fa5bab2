"""Checkpoint folders. A folder store holds them in place, and a bucket holds copies."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from stepwell.fingerprint.files import digest_file, signature
from stepwell.model import serial
from stepwell.storage.folder import clone_file
from stepwell.storage.mirror import inside
from stepwell.storage.volume import Volume

_INDEX = "index.json"
_Index = dict[str, str]  # by relative path: a file's digest, `_FOLDER`, or `_LINK` and a target
_FOLDER = "folder"
_LINK = "link:"


class Checkpoints:
    """A checkpoint's name is `run/step/task`."""

    def __init__(self, volume: Volume, prefix: str, local: Path) -> None:
        self._volume = volume
        self._prefix = prefix
        self._local = local
        self.are_copied = volume.local_path(prefix) is None
        self._indexes: dict[str, _Index] = {}
        self._digests: dict[tuple[Path, tuple[int, ...]], str] = {}

    def folder(self, name: str) -> Path:
        return self._local / name

    def saved(self, step: str) -> set[str]:
        """The names under `run/step` that `restore` can bring."""
        children = self._volume.children(f"{self._prefix}/{step}") if self.are_copied else ()
        return {f"{step}/{child}" for child in children}

    def restore(self, name: str) -> None:
        key, folder = f"{self._prefix}/{name}", self.folder(name)
        index = serial.loads_or_none(self._volume.get(f"{key}/{_INDEX}"), _Index)
        if index is None or index == self._indexes.get(name):
            return
        shutil.rmtree(folder, ignore_errors=True)
        for path, held in index.items():
            target = inside(folder, path)
            if held == _FOLDER:
                target.mkdir(exist_ok=True)
            elif held.startswith(_LINK):
                target.symlink_to(held.removeprefix(_LINK))
            elif not self._volume.download(f"{key}/{held}", target) or digest_file(target) != held:
                # Starting afresh is slower than going on, but half a checkpoint would be wrong.
                shutil.rmtree(folder, ignore_errors=True)
                return
        self._indexes[name] = index

    def sync(self, name: str) -> None:
        """Copy the folder as it is at one moment. If it changes meanwhile, the next call does."""
        folder, key = self.folder(name), f"{self._prefix}/{name}"
        if not self.are_copied or not folder.is_dir():
            return
        before = self._indexes.get(name, {})
        staged: dict[str, Path] = {}
        try:
            with suppress(FileNotFoundError):
                stamps = _stamps(folder)
                index = {
                    str(path.relative_to(folder)): self._stage(path, stamp, before, staged, folder)
                    for path, stamp in stamps.items()
                }
                if index != before and _stamps(folder) == stamps:
                    for digest, copy in staged.items():
                        self._volume.upload(f"{key}/{digest}", copy)
                    self._volume.put(f"{key}/{_INDEX}", serial.dumps(index))
                    self._indexes[name] = index
                    for held in {*before.values()} - {*index.values(), _FOLDER}:
                        if not held.startswith(_LINK):
                            self._volume.delete(f"{key}/{held}")
        finally:
            shutil.rmtree(f"{folder}.staged", ignore_errors=True)

    def discard(self, name: str) -> None:
        shutil.rmtree(self.folder(name), ignore_errors=True)
        if self._indexes.pop(name, None) is not None:
            self._volume.remove_tree(f"{self._prefix}/{name}")

    def tidy(self, run_id: str) -> None:
        """Remove the empty folders that a run's checkpoints have left."""
        for top in (self.folder(run_id), self._volume.local_path(f"{self._prefix}/{run_id}")):
            for folder in (*top.glob("*"), top) if top else ():
                with suppress(OSError):
                    folder.rmdir()

    def discard_run(self, run_id: str) -> None:
        shutil.rmtree(self.folder(run_id), ignore_errors=True)
        self._volume.remove_tree(f"{self._prefix}/{run_id}")

    def _stage(
        self, path: Path, stamp: tuple[int, ...], stored: _Index, staged: dict[str, Path], top: Path
    ) -> str:
        if path.is_dir():
            return f"{_LINK}{os.readlink(path)}" if path.is_symlink() else _FOLDER
        digest = self._digests.get((path, stamp))
        if digest is None or digest not in stored.values():
            copy = inside(Path(f"{top}.staged"), os.urandom(6).hex())
            clone_file(path, copy)
            digest = self._digests[path, stamp] = digest_file(copy)
            if digest not in stored.values():
                staged[digest] = copy
        return digest


def _stamps(folder: Path) -> dict[Path, tuple[int, ...]]:
    """A folder's own stamp would change with each temporary file in it."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() or path.is_dir())
    return {path: signature(path.stat()) if path.is_file() else () for path in paths}
