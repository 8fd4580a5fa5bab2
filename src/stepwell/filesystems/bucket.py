"""A prefix in a bucket, as the home of a store."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from stepwell.filesystems import address, bucket_listing
from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.faults import ChangedError
from stepwell.filesystems.objects import Objects
from stepwell.filesystems.session import Session
from stepwell.model.errors import StorageError

LARGEST_SERVER_COPY = 5 << 30  # S3's limit
_ATTEMPTS = 5  # against other writers of the same key


class BucketVolume:
    """See `Volume` for what each method promises."""

    def __init__(self, where: str) -> None:
        self._address, prefix = address.parse(where)
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._objects = Objects(Session(self._address))

    def url(self, key: str = "") -> str:
        return self._address.url((self._prefix + key).rstrip("/"))

    def local_path(self, key: str) -> None:
        return None

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._objects.get(self._prefix + key, start, length)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return concurrently(self.get, keys)

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        entries = concurrently(self._objects.stat, [self._prefix + key for key in keys])
        return [entry.size if entry else None for entry in entries]

    def put(self, key: str, data: bytes) -> None:
        self._objects.put(self._prefix + key, data)

    def put_many(self, entries: Sequence[tuple[str, bytes]]) -> None:
        # Of two entries for one key the later wins, as it would in a folder.
        concurrently(lambda entry: self.put(*entry), list(dict(entries).items()))

    def create(self, key: str, data: bytes) -> bytes:
        for _ in range(_ATTEMPTS):
            if self._objects.put_if_absent(self._prefix + key, data):
                return data
            if (held := self.get(key)) is not None:
                return held
        raise StorageError(
            f"Can't create {self.url(key)}: the server says that it exists, and that it doesn't.",
            "Check that nothing else is writing and deleting that key.",
        )

    def upload(
        self, key: str, source: Path, *, consume: bool = False, private: bool = False
    ) -> None:
        self._objects.upload(self._prefix + key, source)

    def download(self, key: str, target: Path) -> bool:
        for _ in range(_ATTEMPTS):
            entry = self._objects.stat(self._prefix + key)
            if entry is None:
                return False
            try:
                self._objects.download(entry.key, entry.version, target)
            except ChangedError:
                continue
            return True
        raise ChangedError.of(self.url(key))

    def copy(self, source_key: str, target_key: str) -> None:
        source = self._objects.stat(self._prefix + source_key)
        if source is None:
            raise StorageError(f"Can't copy {self.url(source_key)}: there is no such object.")
        if source.size <= LARGEST_SERVER_COPY:
            self._objects.copy_on_server(source.key, self._prefix + target_key, source.size)
            return
        with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
            self._objects.download(source.key, source.version, Path(folder, "copy"))
            self.upload(target_key, Path(folder, "copy"))

    def children(self, prefix: str) -> list[str]:
        folder = self._prefix + (f"{prefix.rstrip('/')}/" if prefix else "")
        names: set[str] = set()
        for page in bucket_listing.pages(self._objects, folder, deep=False):
            names.update(file.key[len(folder) :] for file in page.files)
            names.update(subfolder[len(folder) : -1] for subfolder in page.folders)
        return sorted(names - {""})

    def walk(self, prefix: str) -> dict[str, int]:
        pages = bucket_listing.pages(self._objects, f"{self._prefix}{prefix}/", deep=True)
        return {file.key[len(self._prefix) :]: file.size for page in pages for file in page.files}

    def move(self, source_key: str, target_key: str) -> None:
        try:
            self.copy(source_key, target_key)
        except StorageError:
            if self.sizes([source_key]) != [None]:
                raise
        else:
            self.delete(source_key)

    def remove_tree(self, prefix: str) -> None:
        concurrently(self.delete, list(self.walk(prefix)))

    def delete(self, key: str) -> None:
        self._objects.delete(self._prefix + key)
