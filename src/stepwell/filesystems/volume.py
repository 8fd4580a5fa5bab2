"""The few operations that the store needs from a folder or a bucket."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol


class Volume(Protocol):
    """Bytes under slash-separated keys. Safe to share between threads.

    A reader never sees a half-written key. Faults are raised as `StorageError`.
    """

    def url(self, key: str = "") -> str:
        """Where a person finds the key: a path, or a URL without credentials."""

    def local_path(self, key: str) -> Path | None:
        """The key's place on this machine, if the volume is a folder."""

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """The content from `start` on, at most `length` (over 0) bytes, or None for no such key."""

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def sizes(self, keys: Sequence[str]) -> list[int | None]: ...

    def put(self, key: str, data: bytes) -> None: ...

    def put_many(self, entries: Sequence[tuple[str, bytes]]) -> None: ...

    def create(self, key: str, data: bytes) -> bytes:
        """Write the key unless it exists, and return what it then holds."""

    def upload(
        self, key: str, source: Path, *, consume: bool = False, private: bool = False
    ) -> None:
        """Copy a file in, in bounded memory. With `consume` it may be moved instead.

        In a folder, only the owner can read a `private` one. A bucket has its own rules of access.
        """

    def download(self, key: str, target: Path) -> bool:
        """Make a private copy, in bounded memory. False if there is no such key."""

    def copy(self, source_key: str, target_key: str) -> None:
        """Make a copy that can be edited without changing the source."""

    def children(self, prefix: str) -> list[str]:
        """Sorted names of the files and folders directly under a folder key."""

    def walk(self, prefix: str) -> dict[str, int]:
        """The size of every key under a folder key, at any depth."""

    def move(self, source_key: str, target_key: str) -> None:
        """Nothing happens if there is no such key."""

    def delete(self, key: str) -> None: ...

    def remove_tree(self, prefix: str) -> None:
        """Delete every key under a folder key. A link is deleted, and not followed."""
