"""Notes on objects that a reader found altered, so that the next run makes them again.

A run's quick look can't find all damage: on a bucket it sees only sizes.
"""

from contextlib import suppress
from functools import cached_property

from stepwell.filesystems.volume import Volume
from stepwell.model.errors import StorageError


class Suspects:
    def __init__(self, volume: Volume, prefix: str) -> None:
        self._volume = volume
        self._prefix = prefix

    @cached_property
    def digests(self) -> set[str]:
        return set(self._volume.children(self._prefix))

    def note(self, digest: str) -> None:
        with suppress(StorageError):  # a reader may have no right to write
            self._volume.put(f"{self._prefix}/{digest}", b"")

    def clear(self, digest: str) -> None:
        """Call it once the object has been written anew."""
        if digest in self.digests:
            self._volume.delete(f"{self._prefix}/{digest}")
            self.digests.discard(digest)
