"""Where `gc` puts things first. A run that misses one of them takes it back.

That is what lets `gc` work beside running runs without a lock: a heap is deleted only once every
run that might have counted on its content has ended, and its content is looked at again then.
"""

from stepwell.filesystems.volume import Volume
from stepwell.model.errors import StorageError


class Trash:
    """A heap holds keys under their own names, as `trash/HEAP/objects/ab/...`."""

    def __init__(self, volume: Volume, prefix: str) -> None:
        self._volume = volume
        self._prefix = prefix
        self.folder = f"{prefix}/trash"

    def heaps(self) -> list[str]:
        return self._volume.children(self.folder)

    def key_in(self, heap: str, key: str) -> str:
        return f"{self.folder}/{heap}/{key.removeprefix(self._prefix + '/')}"

    def original(self, heap: str, key: str) -> str:
        return f"{self._prefix}/{key.removeprefix(f'{self.folder}/{heap}/')}"

    def throw(self, heap: str, key: str) -> None:
        self._volume.move(key, self.key_in(heap, key))

    def take_back(self, key: str) -> bool:
        for heap in self.heaps():
            try:
                # The heap's copy stays, so that two runs can take it back at once.
                if self._volume.sizes([self.key_in(heap, key)]) != [None]:
                    self._volume.copy(self.key_in(heap, key), key)
                    return True
            except StorageError:
                continue
        return False
