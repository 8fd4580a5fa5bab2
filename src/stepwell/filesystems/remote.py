"""A run's remote inputs: their versions, their content and listings of them."""

import builtins
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.faults import ChangedError, NoBucketError
from stepwell.filesystems.patterns import Pattern
from stepwell.model.urls import scheme_of, without_credentials

if TYPE_CHECKING:
    from stepwell.filesystems.objects import Objects
    from stepwell.filesystems.web import WebFile

__all__ = ["ChangedError", "Remote", "RemoteFile"]


class RemoteFile(NamedTuple):
    url: str
    size: int  # 0 also where a web server doesn't say
    version: str  # empty if the server gives nothing that vouches for the content


class Remote:
    """One for each run. Safe to share between threads, and imports nothing until it is used."""

    def __init__(self) -> None:
        self._buckets: dict[str, Objects] = {}
        self._lock = threading.Lock()

    def stat(self, url: str) -> RemoteFile | None:
        """None if there is no such object. A missing bucket is an error."""
        if web_file := _web_file(url):
            found = web_file.stat()
            return RemoteFile(url, *found) if found else None
        objects, key = self._locate(url)
        entry = objects.stat(key) if key and not key.endswith("/") else None
        return RemoteFile(url, entry.size, entry.version) if entry else None

    def stat_many(self, urls: Sequence[str]) -> builtins.list[RemoteFile | None]:
        return concurrently(self.stat, urls)

    def download(self, file: RemoteFile, target: Path) -> str:
        """Save exactly that version or raise `ChangedError`. Returns the content's digest."""
        if web_file := _web_file(file.url):
            return web_file.download(file.version, target)
        objects, key = self._locate(file.url)
        return objects.download(key, file.version, target)

    def identity(self, url: str) -> str:
        """A name without credentials that no object on another server shares."""
        if _web_file(url):
            return without_credentials(url.partition("#")[0])
        objects, key = self._locate(url)
        return f"{objects.session.cloud.endpoint}/{objects.session.address.bucket}/{key}"

    def list(self, pattern: Pattern) -> builtins.list[RemoteFile]:
        """The matching files, sorted by path."""
        from stepwell.filesystems import bucket_listing

        objects, _ = self._locate(pattern.where)
        pattern = pattern.settled(self._exists)
        _, key = self._locate(pattern.folder)
        folder = _as_folder(key)
        entries = bucket_listing.find(objects, folder, pattern.start)
        if not entries and folder and pattern.may_name_a_file:
            entry = objects.stat(folder[:-1])
            entries = [entry] if entry and pattern.matches(key.rpartition("/")[2]) else []
        root = objects.session.address.root
        return [RemoteFile(f"{root}/{key}", size, version) for key, size, version in entries]

    def select(
        self, url: str, starts: Sequence[str], wanted: Callable[[str], object]
    ) -> dict[str, RemoteFile]:
        """By relative path, in order: the wanted files under a prefix, with one of the starts."""
        from stepwell.filesystems import bucket_listing

        objects, key = self._locate(url)
        folder, root = _as_folder(key), objects.session.address.root
        entries = bucket_listing.starting_with(objects, folder, starts, wanted)
        return {
            key[len(folder) :]: RemoteFile(f"{root}/{key}", size, version)
            for key, size, version in entries
        }

    def upload(self, source: Path, url: str) -> RemoteFile:
        objects, key = self._locate(url)
        size = source.stat().st_size
        try:
            return RemoteFile(url, size, objects.upload(key, source))
        except NoBucketError:
            if not objects.make_bucket():
                raise
        return RemoteFile(url, size, objects.upload(key, source))

    def _exists(self, url: str) -> bool:
        from stepwell.filesystems import bucket_listing

        objects, key = self._locate(url)
        pages = bucket_listing.pages(objects, _as_folder(key), deep=False)
        if any(page.files or page.folders for page in pages):
            return True
        return not key.endswith("/") and objects.stat(_as_folder(key)[:-1]) is not None

    def _locate(self, url: str) -> tuple["Objects", str]:
        from stepwell.filesystems import address

        bucket, key = address.parse(url)
        with self._lock:
            if bucket.root not in self._buckets:
                from stepwell.filesystems.objects import Objects
                from stepwell.filesystems.session import Session

                self._buckets[bucket.root] = Objects(Session(bucket))
            return self._buckets[bucket.root], key


def _web_file(url: str) -> "WebFile | None":
    if scheme_of(url) not in ("http", "https"):
        return None
    from stepwell.filesystems.web import WebFile

    return WebFile(url)


def _as_folder(key: str) -> str:
    """As on a disk, a doubled slash in a pattern's folder counts once."""
    return "".join(f"{part}/" for part in key.split("/") if part not in ("", "."))
