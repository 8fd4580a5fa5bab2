"""This module gives a run the versions, contents and listings of files at URLs."""

import builtins
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.paths import inside
from stepwell.filesystems.patterns import Pattern
from stepwell.filesystems.transfers import NoBucketError
from stepwell.model.errors import StorageError
from stepwell.model.urls import last_part, scheme_of, without_credentials

if TYPE_CHECKING:
    from stepwell.filesystems.bucket_client import BucketClient
    from stepwell.filesystems.web import WebFile


class RemoteFile(NamedTuple):
    """This is one version of a file at a URL."""

    url: str
    size: int  # This is also 0 where a web server doesn't say.
    version: str  # This is empty if the server gives nothing that vouches for the content.


class Remote:
    """This reaches files by URL, and keeps a client for each bucket that a run uses.

    It is safe to share between threads, and imports no network library until it is used.
    """

    def __init__(self) -> None:
        self._buckets: dict[str, BucketClient] = {}
        self._lock = threading.Lock()

    def stat(self, url: str) -> RemoteFile | None:
        """Look a file up, or return None if there is none. A missing bucket is an error."""
        if web_file := _web_file(url):
            found = web_file.stat()
            return RemoteFile(url, *found) if found else None
        client, key = self._locate(url)
        entry = client.stat(key) if key and not key.endswith("/") else None
        return RemoteFile(url, entry.size, entry.version) if entry else None

    def stat_many(self, urls: Sequence[str]) -> builtins.list[RemoteFile | None]:
        return concurrently(self.stat, urls)

    def download(self, file: RemoteFile, target: Path) -> str:
        """Save exactly that version or raise `ChangedError`. Return the content's digest."""
        if web_file := _web_file(file.url):
            return web_file.download(file.version, target)
        client, key = self._locate(file.url)
        return client.download(key, file.version, target)

    def identity(self, url: str) -> str:
        """Give a name without credentials that no object on another server shares."""
        if _web_file(url):
            return without_credentials(url.partition("#")[0])
        client, key = self._locate(url)
        return f"{client.cloud.endpoint}/{client.address.bucket}/{key}"

    def list(self, pattern: Pattern) -> builtins.list[RemoteFile]:
        """List the matching files, sorted by path."""
        from stepwell.filesystems.bucket import find_matches

        client, _ = self._locate(pattern.where)
        pattern = pattern.resolved(self._exists)
        _, key = self._locate(pattern.folder)
        folder = _as_folder(key)
        entries = find_matches(client, folder, pattern.start)
        if not entries and folder and pattern.may_name_a_file:
            entry = client.stat(folder[:-1])
            entries = [entry] if entry and pattern.matches(key.rpartition("/")[2]) else []
        root = client.address.root
        return [RemoteFile(f"{root}/{key}", size, version) for key, size, version in entries]

    def select(
        self, url: str, starts: Sequence[str], wanted: Callable[[str], object]
    ) -> dict[str, RemoteFile]:
        """Find the wanted files under a prefix that have one of the starts, by relative path."""
        from stepwell.filesystems.bucket import find_by_starts

        client, key = self._locate(url)
        folder, root = _as_folder(key), client.address.root
        entries = find_by_starts(client, folder, starts, wanted)
        return {
            key[len(folder) :]: RemoteFile(f"{root}/{key}", size, version)
            for key, size, version in entries
        }

    def upload(self, source: Path, url: str) -> RemoteFile:
        """Copy a file to a URL. On Azure, a missing container is made first."""
        client, key = self._locate(url)
        size = source.stat().st_size
        try:
            return RemoteFile(url, size, client.upload(key, source))
        except NoBucketError:
            if not client.make_bucket():
                raise
        return RemoteFile(url, size, client.upload(key, source))

    def _exists(self, url: str) -> bool:
        client, key = self._locate(url)
        pages = client.pages(_as_folder(key), deep=False)
        if any(page.files or page.folders for page in pages):
            return True
        return not key.endswith("/") and client.stat(_as_folder(key)[:-1]) is not None

    def _locate(self, url: str) -> tuple["BucketClient", str]:
        from stepwell.filesystems.bucket_client import BucketClient
        from stepwell.filesystems.clouds.cloud import parse_bucket_url

        bucket, key = parse_bucket_url(url)
        with self._lock:
            if bucket.root not in self._buckets:
                self._buckets[bucket.root] = BucketClient(bucket)
            return self._buckets[bucket.root], key


def _web_file(url: str) -> "WebFile | None":
    if scheme_of(url) not in ("http", "https"):
        return None
    from stepwell.filesystems.web import WebFile

    return WebFile(url)


def _as_folder(key: str) -> str:
    """Turn a key into a folder's prefix. As on a disk, a doubled slash counts once."""
    return "".join(f"{part}/" for part in key.split("/") if part not in ("", "."))


def missing(url: str) -> StorageError:
    return StorageError(f"there is nothing at {without_credentials(url)}", "Check the URL.")


def files_under(remote: Remote, url: str) -> list[tuple[str, RemoteFile]]:
    """List each file under a prefix, with its path relative to that prefix."""
    files = remote.list(Pattern(url, literal=True))
    depth = len([part for part in url.partition("://")[2].split("/") if part not in ("", ".")])
    return [(file.url.partition("://")[2].split("/", depth)[depth], file) for file in files]


def mirror(url: str, is_folder: bool, folder: Path) -> Path:
    """Copy a remote file or prefix into a local folder, and return the copy's path."""
    remote = Remote()
    target = inside(folder, last_part(url))
    if is_folder:
        files = files_under(remote, url)
        concurrently(lambda each: remote.download(each[1], inside(target, each[0])), files)
    elif file := remote.stat(url):
        remote.download(file, target)
    if not target.exists():
        raise missing(url)
    return target
