"""Steps take and return files and folders as `File` and `Dir`.

Stored pickles name these classes by this module, so they must stay in it.
"""

import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any, Protocol, Self

from stepwell.authoring.callsite import mistake
from stepwell.authoring.context import current_task
from stepwell.authoring.references import Reference
from stepwell.model.urls import is_url, last_part, without_credentials

_TEXT_OPTIONS = {"encoding", "errors", "newline"}


class Binding(Protocol):
    """A binding ties a File or Dir to the exact content that the run resolved for it."""

    def fetch(self) -> str: ...

    def reveal(self) -> None:
        """Note that the reader gets to see the local path, and so the folders that it names."""

    def url(self) -> str: ...


class Data:
    """The base of `File` and `Dir`, which count in a key by their name and their content.

    Their place counts too for a step that takes their path.
    """

    def __init__(self, where: "str | os.PathLike[str]") -> None:
        if isinstance(where, Reference):
            raise where._not_a_value(f"sw.{type(self).__name__}()")
        if not isinstance(where, str | os.PathLike) or where == "":
            raise mistake(
                f"sw.{type(self).__name__} needs a path or a URL, not {where!r}",
                'For example: sw.File("data/train.csv") or sw.Dir("s3://bucket/images").',
            )
        self._binding: Binding | None = where._binding if isinstance(where, Data) else None
        self._where: str = where._where if isinstance(where, Data) else os.fspath(where)
        self._fetched: str | None = None

    @classmethod
    def _bound(cls, name: str, binding: Binding) -> Self:
        data = cls(name)
        data._binding = binding
        return data

    @property
    def name(self) -> str:
        """The name is the last part of the path."""
        if self._binding:
            return self._where
        if is_url(self._where):
            return last_part(self._where)
        return os.path.basename(os.path.abspath(os.path.expanduser(self._where)))

    @property
    def url(self) -> str:
        """This says where the data is. A step that reads this runs again when the data moves."""
        return self._binding.url() if self._binding else without_credentials(self._where)

    @property
    def path(self) -> Path:
        """This path is local. Remote data is fetched on first use."""
        return Path(self)

    def __fspath__(self) -> str:
        if self._binding:
            self._binding.reveal()
        return self._local()

    def _local(self) -> str:
        """Return the local path without noting a read, for code that keeps it from the step."""
        if self._binding:
            return self._binding.fetch()
        if not is_url(self._where):
            return os.path.expanduser(self._where)
        if self._fetched is None or not os.path.exists(self._fetched):
            self._fetched = current_task().fetch(self._where, isinstance(self, Dir))
        return self._fetched

    def __str__(self) -> str:
        # Libraries that predate os.PathLike call str(), and so do f-strings that build commands.
        return self.__fspath__() if self._binding else self.url

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name if self._binding else self.url!r})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[str]]:
        # A step's own worker processes can't ask the run for data, so they get a local path.
        return type(self), (self.__fspath__() if self._binding else self._where,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def _identity(self) -> tuple[str, object]:
        return self._where, self._binding


class _DataReader(io.FileIO):
    """An open file, whose path counts as taken only if the step asks for its name."""

    def __init__(self, data: Data) -> None:
        self._data = data
        super().__init__(data._local())

    @property
    def name(self) -> str:
        return os.fspath(self._data)

    @name.setter
    def name(self, _: object) -> None:
        """FileIO sets it as it opens the file."""


class File(Data):
    """A file, by path or by `s3://`, `az://`, `gs://` or `https://` URL."""

    @property
    def stem(self) -> str:
        return PurePath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        known = {"r": _TEXT_OPTIONS, "rt": _TEXT_OPTIONS, "rb": set()}
        if not self._binding or mode not in known or options.keys() - known[mode]:
            return open(self, mode, **options)
        reader = io.BufferedReader(_DataReader(self))
        if mode == "rb":
            return reader
        text = io.TextIOWrapper(reader, **options)
        text.mode = mode  # type: ignore[misc]
        return text

    def read_text(self, encoding: str = "utf-8-sig") -> str:
        return Path(self._local()).read_text(encoding)

    def read_bytes(self) -> bytes:
        return Path(self._local()).read_bytes()


class Dir(Data):
    """A folder, by path or by `s3://`, `az://` or `gs://` URL."""

    def __truediv__(self, part: "str | os.PathLike[str]") -> Path:
        return self.path / part

    def iterdir(self) -> Iterator[Path]:
        return self.path.iterdir()

    def glob(self, pattern: str) -> Iterator[Path]:
        return self.path.glob(pattern)

    def rglob(self, pattern: str) -> Iterator[Path]:
        return self.path.rglob(pattern)
