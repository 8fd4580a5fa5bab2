"""Putting files that another machine can't reach into the store."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from stepwell.model.errors import StorageError
from stepwell.model.urls import is_url, without_credentials
from stepwell.model.values import DIR, FILE, Value
from stepwell.runner.session import Session


class InputUploader:
    def __init__(self, session: Session, is_at_hand: Callable[[Path], bool]) -> None:
        self._session = session
        self._store = session.store
        self._is_at_hand = is_at_hand

    def upload(self, values: Iterable[Value]) -> None:
        files = {
            part.own: part
            for value in values
            for part in value.walk()
            if part.codec == FILE and self._needs_upload(part)
        }
        local = {own: file.size for own, file in files.items() if not is_url(file.location)}
        lacking = self._store.objects.faults(local)
        self._store.objects.each(
            self._put, [f for own, f in files.items() if own in lacking or own not in local]
        )

    def portable(self, value: Value) -> Value:
        """The same digests, with objects in the store standing for what was uploaded."""
        parts = list(map(self.portable, value.parts))
        if value.codec not in (FILE, DIR) or not self._needs_upload(value):
            return replace(value, parts=parts) if parts else value
        stored = value.codec == FILE and (self._store.remote_files.fetched(value) or value.own)
        origin = self._session.kit.present.place_of(value)
        return replace(value, parts=parts, object=stored or "", location="", origin=origin)

    def _needs_upload(self, data: Value) -> bool:
        if is_url(data.location):
            return without_credentials(data.location) != data.location
        return bool(data.location) and not self._is_at_hand(Path(data.location))

    def _put(self, file: Value) -> None:
        store = self._store
        if is_url(file.location):
            copy = store.scratch / os.urandom(6).hex()
            store.objects.put_file(copy, store.remote_files.fetch(file, copy), consume=True)
            return
        store.objects.put_file(Path(file.location), file.own)
        if not store.local_files.is_unchanged(file):
            store.volume.delete(store.objects.key(file.own))
            raise StorageError(f"{file.location} changed during the run", "Run the pipeline again.")
