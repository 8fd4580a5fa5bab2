"""This module describes files and folders outside the store as values, and fetches remote ones.

A local file is known by the digest of its content. A remote one is known by its version until
somebody has fetched it, and from then on by its content too.
"""

import os
import stat
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.folder import clone_file
from stepwell.filesystems.paths import IGNORE_FILE, INTERNAL, own_paths
from stepwell.filesystems.remote import Remote, RemoteFile, files_under, missing
from stepwell.filesystems.volume import Volume
from stepwell.fingerprint.files import FileDigests, signature
from stepwell.model.debug import debug
from stepwell.model.errors import StorageError, UsageError
from stepwell.model.names import did_you_mean
from stepwell.model.reads import ABSENT
from stepwell.model.urls import last_part, without_credentials
from stepwell.model.values import DIR, FILE, Value
from stepwell.store import trees
from stepwell.store.format import object_path

_VERSIONS = f"{INTERNAL}/versions"
_NEVER_DATA = ("__pycache__", ".stepwell")


def _version_of(status: os.stat_result) -> str:
    """Return text that changes whenever the file is touched.

    It leaves out the ctime of a step folder's shared file, which each reused run moves.
    """
    size, mtime, ctime, *place = signature(status)
    is_shared = status.st_nlink > 1 and not status.st_mode & stat.S_IWUSR
    return "-".join(map(str, (size, mtime, 0 if is_shared else ctime, *place)))


def require(path: Path, is_folder: bool) -> None:
    """Raise an error that helps the user, unless such a file or folder exists."""
    if not os.path.exists(path):
        noun = "folder" if is_folder else "file"
        raise UsageError(f"there is no {noun} {path}", _where_to_look(path))
    if path.is_dir() and not is_folder:
        raise UsageError(f"{path} is a folder", "Use sw.Dir for a folder.")
    if is_folder and not path.is_dir():
        raise UsageError(f"{path} is a file", "Use sw.File for a file.")


class LocalFiles:
    """Describes the files and folders of this machine as values, with their contents' digests.

    `skipped` lists Stepwell's own folders, which are no part of a folder that happens to hold
    them.
    """

    def __init__(self, digests: FileDigests, skipped: Callable[[], Collection[Path]]) -> None:
        self._digests = digests
        self._skipped = skipped

    def file(self, path: Path) -> Value:
        try:
            status = path.stat()
            content = self._digests.digest(path)
        except OSError as error:
            require(path, is_folder=False)
            raise _unreadable(error) from error
        return trees.file_value(
            path.name,
            content,
            status.st_size,
            location=str(path),
            version=_version_of(status),
            executable=bool(status.st_mode & stat.S_IXUSR),
        )

    def folder(self, path: Path, file: Callable[[Path], Value] | None = None) -> Value:
        """Describe a folder with all that it holds. `file` may replace the method of that name."""
        require(path, is_folder=True)
        describe = file or self.file
        try:
            entries = [
                (key, trees.empty_folder() if key.endswith("/") else describe(path / key))
                for key in self._keys(path)
            ]
        except OSError as error:
            raise _unreadable(error) from error
        return trees.folder_value(path.name, entries, str(path))

    def is_unchanged(self, value: Value) -> bool:
        """Tell whether nothing has touched the data since the value was made, however briefly."""
        try:
            if value.codec != DIR:
                return _version_of(os.stat(value.location)) == value.version
            files = (part for part in value.parts if part.location)
            return self._keys(Path(value.location)) == value.keys and all(
                map(self.is_unchanged, files)
            )
        except OSError:
            return False

    def _keys(self, top: Path) -> list[str]:
        """List the relative paths in a bucket's order. An empty folder's ends with a slash."""
        closed = {os.path.realpath(path) for path in (top, *self._skipped())}
        return sorted(_walk(str(top), "", closed), key=os.fsencode)


def _walk(folder: str, prefix: str, closed: set[str]) -> Iterator[str]:
    """Yield the paths below a folder. It enters no folder in `closed`, which also stops loops."""
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in _NEVER_DATA]
    if prefix and not entries:
        yield prefix
    if any(each.name == INTERNAL and os.path.realpath(each) in closed for each in entries):
        # With some layouts, this run has added a folder since the store was opened.
        closed = closed | {os.path.realpath(path) for path in own_paths(Path(folder))}
    for entry in entries:
        if entry.is_file():
            if entry.name != IGNORE_FILE or os.path.realpath(entry.path) not in closed:
                yield prefix + entry.name
        elif entry.is_dir() and (real := os.path.realpath(entry.path)) not in closed:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", closed | {real})


def _unreadable(error: OSError) -> StorageError:
    return StorageError(
        f"can't read {error.filename}: {error.strerror}", "It must be a regular, readable file."
    )


def _where_to_look(path: Path) -> str:
    siblings = os.listdir(path.parent) if os.access(f"{path.parent}/", os.R_OK) else []
    return f"{did_you_mean(path.name, siblings)} Relative paths start at the project root.".lstrip()


def is_remote(value: Value) -> bool:
    """Tell whether the value is a file in a bucket or on a server."""
    return value.codec == FILE and bool(value.url)


class RemoteFiles:
    """Describes remote files as values, downloads them, and remembers what they held.

    The store keeps the content's digest for each version that was downloaded, and for each name and
    size. So a file that was only uploaded again needn't make a step run.
    """

    def __init__(self, volume: Volume, cache: Path) -> None:
        self._volume = volume
        self._cache = cache
        self.remote = Remote()
        # These four go by the `own` digest of a file's value, which names its version.
        self._contents: dict[str, str] = {}  # It has the digests of the known contents.
        self._copies: dict[str, Path] = {}  # It has the downloads that are kept in the cache.
        self._locks: dict[str, threading.Lock] = {}
        self._asked_for: set[str] = set()

    def value_of(self, file: RemoteFile) -> Value:
        """Describe an entry of a listing. A file without a version is downloaded for that."""
        if file.version:
            own = trees.digest_of("version", self.remote.identity(file.url), file.version)
        else:
            # Nothing vouches for the content, so the only check is to read it.
            copy = self._new_copy()
            own = self.remote.download(file, copy)
            self._contents[own], self._copies[own] = own, copy
        name = last_part(file.url)
        return trees.file_value(name, own, file.size, location=file.url, version=file.version)

    def files(self, urls: Sequence[str]) -> list[Value]:
        found = self.remote.stat_many(urls)
        if None in found:
            raise missing(urls[found.index(None)])
        return [self.value_of(file) for file in found if file]

    def folder(self, url: str) -> Value:
        entries = [(path, self.value_of(file)) for path, file in files_under(self.remote, url)]
        if not entries:
            raise missing(url)
        return trees.folder_value(last_part(url), entries, url)

    def state(self, url: str) -> str:
        """Return the state for a read of a file, or with a closing slash of a prefix."""
        if url.endswith("/"):
            return self.folder(url).digest
        file = self.remote.stat(url)
        return self.value_of(file).digest if file else ABSENT

    def content(self, url: str) -> str:
        """Return the digest of what is there now. Only an unknown version is downloaded."""
        if (found := self.remote.stat(url)) is None:
            return ABSENT
        file = self.value_of(found)
        self.recall([file])
        return self.fetched(file) or self.confirm(file)

    def upload(self, source: Path, url: str, content: str) -> None:
        """Upload a file whose content has this digest, and remember its new version."""
        if (found := self.remote.upload(source, url)).version:
            self._learn(self.value_of(found), content)

    def fetch(self, file: Value, target: Path) -> str:
        """Make a private copy, and return the digest of its content."""
        with self._locks.setdefault(file.own, threading.Lock()):
            if not file.version and file.own not in self._asked_for:
                # A file that was just written has no version yet. Next time it may have one.
                self._asked_for.add(file.own)
                self._volume.put(self._name_key(file), file.own.encode())
            # Most files are wanted once, so a copy is kept only of one that is wanted again.
            if file.own not in self._asked_for and file.own not in self._copies:
                self._asked_for.add(file.own)
                return self._download(file, target)
        content = self.confirm(file)
        clone_file(self._copies[file.own], target)
        return content

    def confirm(self, file: Value) -> str:
        """Download a copy that is kept for the task, and return the digest of its content."""
        with self._locks.setdefault(file.own, threading.Lock()):
            if file.own not in self._copies:
                copy = self._new_copy()
                self._download(file, copy)
                self._copies[file.own] = copy
        return self._contents[file.own]

    def fetched(self, file: Value) -> str | None:
        """Return the content's digest, if this process has learnt it."""
        return self._contents.get(file.own)

    def recall(self, files: Sequence[Value]) -> dict[str, str]:
        """Look up the digests of these files' contents, by their `own` digests.

        For an unknown version this is a guess: the content of the last file with its name and size.
        """
        unknown = [file for file in files if file.own not in self._contents]
        found = self._volume.get_many([self._version_key(file) for file in unknown])
        for file, data in zip(unknown, found, strict=True):
            if data:
                self._contents[file.own] = data.decode(errors="replace")
        unknown = [file for file in unknown if file.own not in self._contents]
        found = self._volume.get_many([self._name_key(file) for file in unknown])
        guesses = zip(unknown, found, strict=True)
        return {f.own: data.decode(errors="replace") for f, data in guesses if data} | {
            file.own: self._contents[file.own] for file in files if file.own in self._contents
        }

    def confirm_all(self, files: Sequence[Value]) -> None:
        concurrently(self.confirm, files)

    def _download(self, file: Value, target: Path) -> str:
        debug("downloading %s, %d bytes", without_credentials(file.location), file.size)
        content = self.remote.download(RemoteFile(file.location, file.size, file.version), target)
        self._learn(file, content)
        return content

    def _learn(self, file: Value, content: str) -> None:
        if self._contents.get(file.own) != content:
            self._contents[file.own] = content
            keys = self._version_key(file), self._name_key(file)
            self._volume.put_many([(key, content.encode()) for key in keys])

    def _new_copy(self) -> Path:
        self._cache.mkdir(parents=True, exist_ok=True)
        return self._cache / os.urandom(8).hex()

    def _version_key(self, file: Value) -> str:
        return f"{_VERSIONS}/{object_path(file.own)}"

    def _name_key(self, file: Value) -> str:
        return f"{_VERSIONS}/{object_path(trees.digest_of('name', file.name, file.size))}"
