"""Reading and writing the objects of one bucket, by their whole keys."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import obstore

from stepwell.filesystems import downloads
from stepwell.filesystems.address import check_key
from stepwell.filesystems.clouds.cloud import Entry, version_of
from stepwell.filesystems.faults import ChangedError, Fault
from stepwell.filesystems.session import Session, as_faults, is_absent
from stepwell.filesystems.transfers import Progress
from stepwell.model.errors import StorageError

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, PutResult
    from obstore.store import ObjectStore

T = TypeVar("T")

PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000


class Objects:
    """Safe to share between threads. Faults are raised as `StorageError`."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._bucket_exists = False

    def stat(self, key: str) -> Entry | None:
        head = self._read(key, lambda store: obstore.get(store, key, options={"head": True}))
        if head is None and not self._bucket_exists:
            # An answer to HEAD has no body to say whether the key is missing, or the bucket.
            self._read(key, lambda store: _get(store, key, {"range": (0, 1)}))
        self._bucket_exists = True
        if head is None or head.attributes.get("hdi_isfolder", "").lower() == "true":
            return None
        return Entry(key, head.meta["size"], version_of(head.meta["e_tag"]))

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        options: GetOptions = {"range": {"offset": start}} if start else {}
        if length:
            options = {"range": (start, start + length)}
        return self._read(key, lambda store: _get(store, key, options))

    def download(self, key: str, version: str, target: Path) -> str:
        """Save exactly that version, and return its digest."""
        url = self.session.address.url(key)

        def open_from(offset: int, timeout: float) -> downloads.Stream:
            start = offset if version else 0
            options: GetOptions = {"range": {"offset": start}} if start else {}
            try:
                with as_faults():
                    result = obstore.get(self.session.store(timeout), key, options=options)
            except Fault as fault:
                if is_absent(fault) or fault.status == 416:
                    raise ChangedError.of(url) from None
                raise
            if version and version_of(result.meta["e_tag"]) != version:
                raise ChangedError.of(url)
            return downloads.Stream(start, result.meta["size"], _pieces(result))

        with self._using("download", key):
            return downloads.save(open_from, target, url, self.session.retries)

    def put(self, key: str, data: bytes) -> str:
        """Gives the new version."""
        if len(data) > PART_BYTES:
            return self._put_in_parts(key, BytesIO(data), len(data))
        with self._using("write", key):
            written = self.session.call(
                lambda store: obstore.put(store, key, data, use_multipart=False),
                _slowness(len(data)),
            )
        return version_of(written["e_tag"])

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """False if the key exists. That may be by this very call, if an answer was lost."""
        with self._using("write", key):
            try:
                self.session.call(
                    lambda store: obstore.put(store, key, data, mode="create"), _slowness(len(data))
                )
            except Fault as fault:
                if fault.status not in (409, 412):
                    raise
                return False
        return True

    def upload(self, key: str, source: Path) -> str:
        try:
            with source.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size > PART_BYTES:
                    return self._put_in_parts(key, file, size)
                return self.put(key, file.read())
        except OSError as error:
            raise StorageError(
                f"Can't upload {source}: {error.strerror or error}.", "Check that it can be read."
            ) from error

    def make_bucket(self) -> bool:
        """False where that takes more than a name, as on S3 and GCS."""
        if (maker := getattr(self.session.cloud, "make_container", None)) is None:
            return False
        with self.session.explained("create", ""):
            try:
                self.session.retries.call(maker)
            except Fault as fault:
                if fault.code != "ContainerAlreadyExists":
                    raise
        return True

    def copy_on_server(self, source_key: str, target_key: str, size: int) -> None:
        with self._using("write", target_key):
            self.session.call(
                lambda store: obstore.copy(store, source_key, target_key), _slowness(size >> 4)
            )

    def delete(self, key: str) -> None:
        with self._allowing_absence("delete", key):
            if deleter := self.session.cloud.deleter:
                self.session.retries.call(partial(deleter, key))
            else:
                self.session.call(lambda store: obstore.delete(store, key))

    def _put_in_parts(self, key: str, file: BinaryIO, size: int) -> str:
        part_bytes = max(PART_BYTES, size // _MOST_PARTS + 1)

        def parts() -> Iterator[bytes]:
            file.seek(0)
            progress.update(0, size)
            while part := file.read(part_bytes):
                yield part
                progress.update(file.tell(), size)

        def put(store: "ObjectStore") -> "PutResult":
            return obstore.put(
                store, key, parts(), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE
            )

        label = self.session.address.url(key)
        with self._using("write", key), Progress(label) as progress:
            return version_of(self.session.call(put, _slowness(part_bytes), parts=True)["e_tag"])

    def _read(self, key: str, request: Callable[["ObjectStore"], T]) -> T | None:
        with self._allowing_absence("read", key):
            return self.session.call(request)
        return None

    @contextmanager
    def _allowing_absence(self, verb: str, key: str) -> Iterator[None]:
        with self._using(verb, key):
            try:
                yield
            except Fault as fault:
                if not is_absent(fault):
                    raise

    def _using(self, verb: str, key: str) -> AbstractContextManager[None]:
        check_key(self.session.address, key)
        return self.session.explained(verb, key)


def _get(store: "ObjectStore", key: str, options: "GetOptions") -> bytes:
    try:
        with as_faults():
            return bytes(obstore.get(store, key, options=options).bytes())
    except Fault as fault:
        if fault.status != 416:
            raise
        return b""  # the range starts at or past the end


def _pieces(result: "GetResult") -> Iterator[bytes]:
    with as_faults():
        yield from result.stream(downloads.PIECE_BYTES)


def _slowness(size: int) -> int:
    """Sending counts as silence, so larger bodies get longer. Powers of two share clients."""
    return 1 << (size >> 21).bit_length()
