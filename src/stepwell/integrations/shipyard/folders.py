"""A task gets its own copy of the folders of an Azure Batch node, and may share writable volumes.

A container's reads and writes can't be seen, so each task notes in a volume's change log the files
that changed while it ran. Those are its outputs. All other files are inputs of every task that has
the volume. A change log that is lost costs one run.
"""

import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from stepwell.authoring.context import TaskScope
from stepwell.authoring.data import Data, Dir
from stepwell.filesystems.folder import append_to, clone_file
from stepwell.fingerprint.files import FileDigests, digest_file, signature
from stepwell.integrations.shipyard.recipe import (
    CONTAINER_ROOT,
    OWN_FOLDER,
    InputTransfer,
    OutputTransfer,
    Recipe,
    absolute,
    folder_variables,
    is_within,
)
from stepwell.model import serial
from stepwell.model.errors import StepwellError
from stepwell.store.trees import digest_of

Signatures = dict[str, tuple[int, ...]]


class NodeFolders:
    """These folders stand in for a node's, and are private to one task so that it can be reused.

    `variables` name the folders as a container finds them.
    """

    def __init__(self, scope: TaskScope, recipe: Recipe, variables: Mapping[str, str]) -> None:
        self._scope, self._recipe, self.variables = scope, recipe, variables
        self.root = scope.folder("node")
        self.task = self.root / recipe.folder
        # The signature of each input tells later whether the command has changed it.
        self._inputs: dict[Path, tuple[int, ...]] = {}
        for folder in folder_variables(str(self.root), recipe.folder).values():
            os.makedirs(folder, exist_ok=True)

    def locate(self, path: str) -> Path:
        """Find a path of the job file on this machine, also if it leads into a volume."""
        path = absolute(path, self.variables)
        mounts = [m for m in self._recipe.mounts if m.host_path]
        places = {absolute(m.container_path, self.variables): m.host_path for m in mounts}
        for inside in sorted(places, reverse=True):
            if is_within(path, inside):
                return self.on_host(places[inside] + path[len(inside) :])
        return self.on_host(path)

    def on_host(self, path: str) -> Path:
        """Find a path on this machine, leaving volumes aside."""
        path = absolute(path, self.variables)
        if is_within(path, CONTAINER_ROOT):
            return self.root / os.path.relpath(path, CONTAINER_ROOT)
        return Path(path)

    def inherit(self, folders: Data) -> None:
        """Take over what an earlier task left outside its own folder."""
        for name, path in self._fetch(folders).items():
            _move(path, self.root / name)

    def place(self, data: Data, wanted: InputTransfer) -> None:
        files = self._fetch(data)
        files = {n: p for n, p in files.items() if re.match(wanted.matching, n)}
        if wanted.rename and len(files) > 1:
            message = f"--rename takes one file, and {wanted.argument} has {len(files)}"
            raise StepwellError(message, "Narrow `remote_path` or `include`.")
        top = self.on_host(wanted.local_path)
        for name, path in files.items():
            self.put(path, top if wanted.rename else top / wanted.name_of(name), wanted.mode)

    def place_blob(self, blob: Data, name: str) -> None:
        if not name:
            raise StepwellError(
                f"the blob {blob.name!r} has no name before its first dot",
                "Exclude it, or choose another `task_filepath`.",
            )
        self.put(self._fetch(blob)[blob.name], self.task / "wd" / name, 0o770)

    def put(self, path: Path, target: Path, mode: int | None) -> None:
        if not is_within(os.path.realpath(target.parent), os.path.realpath(self.root)):
            raise StepwellError(f"{target} is outside the task's folders", "Rename the blob.")
        _move(path, target)
        if mode is not None:
            target.chmod(mode)
        # With an old time on it, even an edit in the same clock tick shows.
        status = target.stat()
        os.utime(target, (status.st_atime, status.st_mtime - 2))
        self._inputs[target] = signature(target.stat())

    def open_to_all(self) -> None:
        """Let a container that runs as another user do all that the owner may do."""
        for path in [self.root, *self.root.rglob("*")]:
            path.chmod((path.stat().st_mode >> 6 & 7) * 0o111)
            if path in self._inputs:
                self._inputs[path] = signature(path.stat())

    def files(self) -> Iterator[Path]:
        return (real for _, real in self._files(self.root))

    def made(self) -> tuple[dict[str, Path], dict[str, Path]]:
        """Return the new and changed files in the working folder, and those for later tasks."""
        files = {
            path: real
            for path, real in self._files(self.root)
            if self._inputs.get(path) != signature(real.stat())
        }
        own = self.root / OWN_FOLDER
        shared = {path: real for path, real in files.items() if not path.is_relative_to(own)}
        return _relative(files, self.task / "wd"), _relative(shared, self.root)

    def whole_task(self) -> dict[str, Path]:
        return _relative(dict(self._files(self.task)), self.task)

    def to_upload(self, output: OutputTransfer) -> dict[str, Path] | None:
        """Return the files by their blobs' names, or None if nothing is at `local_path`."""
        top = self.locate(output.local_path)
        if not top.exists():
            return None
        found = _relative(dict(self._files(top)), top if top.is_dir() else top.parent)
        files = {name: path for name, path in found.items() if re.match(output.matching, name)}
        if output.rename and len(files) > 1:
            message = f"--rename takes one file, and {output.local_path} has {len(files)}"
            raise StepwellError(message, "Narrow `local_path` or `include`.")
        if output.rename:
            return dict(zip([output.prefix], files.values(), strict=False))
        return {os.path.join(output.prefix, output.name_of(n)): path for n, path in files.items()}

    def _files(self, top: Path) -> Iterator[tuple[Path, Path]]:
        """Yield each file with its real path. A container's link mustn't lead to a file outside."""
        bounds = os.path.realpath(self.root if top.is_relative_to(self.root) else top)
        for path, _ in regular_files(str(top)):
            if is_within(real := os.path.realpath(path), bounds):
                yield Path(path), Path(real)

    def _fetch(self, data: Data) -> dict[str, Path]:
        copy = self._scope.folder("fetched") / os.urandom(6).hex()
        self._scope.take(data, copy)
        if not isinstance(data, Dir):
            return {data.name: copy}
        return _relative({path: path for path in copy.rglob("*") if path.is_file()}, copy)


def gather(files: Mapping[str, Path], folder: Path) -> Path:
    """Put the files in a folder, without copying them where that can be avoided."""
    for name, path in files.items():
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, target)
        except OSError:
            clone_file(path, target)
            shutil.copymode(path, target)
    return folder


def _relative(files: Mapping[Path, Path], top: Path) -> dict[str, Path]:
    return {str(p.relative_to(top)): real for p, real in files.items() if p.is_relative_to(top)}


def _move(path: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise StepwellError(
            f"the input {target.name!r} would be both a file and a folder, or lie in a file",
            "Give one of the inputs another path.",
        ) from None


def regular_files(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files under a folder, or the file itself. Links to folders aren't followed."""
    paths = [top]
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != ".stepwell"]
        paths += (os.path.join(folder, name) for name in names)
    for path in sorted(paths):
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                yield path, status


def signatures(top: str) -> Signatures:
    return {path: signature(status) for path, status in regular_files(top)}


def note_changes(volume: str, change_log: str, before: Signatures, run_id: str) -> dict[str, str]:
    """Log and return the digests of the new and changed files, and "" for those that are gone."""
    after = signatures(volume)
    changed = {path: "" for path in before if path not in after}
    for path, now in after.items():
        if before.get(path) != now:
            with suppress(OSError):
                changed[path] = digest_file(path)
    if changed:
        lines = (serial.dumps((*entry, run_id)) + b"\n" for entry in changed.items())
        append_to(Path(change_log), b"".join(lines))
    return changed


def inputs_digest(volume: str, change_log: str, digests: FileDigests) -> str:
    """Digest the volume's files, except for those that are still as a task left them."""
    left = {entry[:2] for entry in _entries(change_log)}
    found = []
    for path, status in regular_files(volume):
        try:
            content = digests.digest(path)
        except OSError:
            content = str(signature(status))
        if (path, content) not in left:
            found.append((os.path.relpath(path, volume), content))
    return digest_of(found)


@cache
def shared_logs(change_log: str) -> frozenset[str]:
    """Return the files that several tasks of one run have changed in turn."""
    versions: Mapping[tuple[str, str], set[str]] = defaultdict(set)
    for path, digest, run_id in _entries(change_log):
        versions[path, run_id].add(digest)
    return frozenset(path for (path, _), found in versions.items() if len(found) > 1)


def _entries(change_log: str) -> list[tuple[str, ...]]:
    """Read a change log. Each entry has a path, its digest and the run's id."""
    try:
        lines = Path(change_log).read_bytes().splitlines()
    except OSError:
        return []
    return [entry for line in lines if (entry := serial.loads_or_none(line, tuple[str, str, str]))]
