"""Files and folders in values that are loaded outside a task."""

import os

from stepwell.authoring.data import Data, Dir, File
from stepwell.filesystems.mirror import inside
from stepwell.model.errors import StepwellError
from stepwell.model.urls import is_url, without_credentials
from stepwell.model.values import DIR, FILE, Value
from stepwell.store.encoding.paths import relative_place
from stepwell.store.store import Store


class StoredData:
    """Copies the data out of the store on first use."""

    def __init__(self, store: Store, value: Value) -> None:
        self.value = value
        self._store = store
        self._path = "" if is_url(value.location) else value.location

    def fetch(self) -> str:
        if not self._path:
            target = inside(self._store.scratch / os.urandom(4).hex(), relative_place(self.value))
            self._store.materialise(self.value, target)
            self._path = str(target)
        return self._path

    def reveal(self) -> None:
        """No step is running, so there is no read to note."""

    def url(self) -> str:
        if self.value.object:
            return self._store.objects.url(self.value.object)
        return without_credentials(self.value.location) or self.fetch()


def bind(store: Store, value: Value) -> Data:
    if value.codec not in (FILE, DIR):
        raise StepwellError(f"this {value.summary} couldn't be stored: {value.unhashable}")
    return (Dir if value.codec == DIR else File)._bound(value.name, StoredData(store, value))


def bound_value(part: object) -> Value | None:
    """The inverse of `bind`."""
    binding = part._binding if isinstance(part, Data) else None
    return binding.value if isinstance(binding, StoredData) else None
