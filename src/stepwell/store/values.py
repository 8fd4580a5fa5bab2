"""This module puts values into the store, loads them, and shows them without loading them.

It imports `encoding` lazily, because that needs much of what a run needs, and reports don't.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stepwell.filesystems.paths import inside
from stepwell.fingerprint.files import digest_bytes
from stepwell.fingerprint.values.plain import from_json
from stepwell.model import serial
from stepwell.model.names import StepIds, folder_name
from stepwell.model.values import (
    CONTAINERS,
    DICT,
    DIR,
    FILE,
    HELD,
    IN_PROJECT,
    JSON,
    LINKED,
    LIST,
    MANIFEST,
    PATHS,
    TUPLE,
    Value,
)
from stepwell.store import trees
from stepwell.store.files import LocalFiles, is_remote
from stepwell.store.objects import Objects

_EMBEDDED_BYTES = 16_000


def objects_of(value: Value) -> dict[str, int]:
    """Return the size of each object that the value names, by its digest."""
    return {part.object: part.size for part in value.walk() if part.object}


def encoded_objects(value: Value) -> list[str]:
    """List the objects that loading reads. Files are fetched only when they are opened."""
    if value.is_data:
        return []
    inner = [digest for part in value.parts for digest in encoded_objects(part)]
    return [value.object, *inner] if value.object else inner


def _distinct(keys: list[str]) -> list[str]:
    """Make a file name of each key. One that had to be changed gives way to the others."""
    names = StepIds()
    names.reserve(key for key in keys if folder_name(key) == key)
    return [key if folder_name(key) == key else names.next(key) for key in keys]


def as_files(value: Value, stem: str = "value") -> Iterator[tuple[str, Value]]:
    """Yield the files that make up a value, each with its relative path."""
    if value.codec == FILE:
        yield (value.name if stem == "value" else f"{stem}/{value.name}"), value
    elif value.codec == DIR:
        prefix = "" if stem == "value" else f"{stem}/"
        yield from ((prefix + path, part) for path, part in value.entries() if part.codec == FILE)
    elif value.codec in CONTAINERS:
        names = value.keys or map(str, range(len(value.parts)))
        for name, part in zip(_distinct(list(names)), value.parts, strict=True):
            yield from as_files(part, f"{stem}/{name}")
    elif value.codec in (LINKED, PATHS):
        yield from as_files(value.parts[0], stem)
    elif value.codec != HELD:
        from stepwell.store.encoding import codecs

        yield stem + (".json" if value.codec == JSON else codecs.extension(value.codec)), value


def _read(value: Value, objects: Objects) -> bytes:
    return objects.get(value.object) if value.object else value.embedded


def _expanded(value: Value, objects: Objects) -> Value:
    return serial.loads(objects.get(value.object), Value) if value.codec == MANIFEST else value


class PathCopies:
    """The copies on this machine that the plain paths in a stored value lead to.

    A step may return the path of a file in a folder that is gone after the run, so the file is
    stored with the value. A reader outside any step gets the path of a copy in `folder`, which
    outlasts the run. `gc` removes the copies that are old.
    """

    def __init__(
        self,
        folder: Path,
        root: Path,
        objects: Objects,
        local_files: LocalFiles,
        private_copy: Callable[[Value, str], Path],
    ) -> None:
        self._folder = folder
        self._root = root
        self._objects = objects
        self._local_files = local_files
        self._private_copy = private_copy

    def path(self, data: Value) -> str:
        """Return where the file or folder lies once it is brought."""
        from stepwell.store.encoding.paths import COPIES, relative_place, token_of

        if data.codec == IN_PROJECT:
            return os.path.normpath(self._root / data.place)
        name = COPIES + token_of(data).strip("/{}").partition(":")[2]
        return str(self._folder / name / "0" / relative_place(data))

    def bring(self, data: Value) -> str:
        """Put the data at its path, unless it lies there as it was stored, and return the path."""
        path = Path(self.path(data))
        if data.codec == IN_PROJECT:
            return str(path)
        data = _expanded(data, self._objects)
        os.makedirs(home := self._folder / path.relative_to(self._folder).parts[0], exist_ok=True)
        os.utime(home)
        if path.exists():
            if self._holds(path, data):
                return str(path)
            # Somebody has edited the copy, so it is moved aside and not replaced.
            path.rename(inside(self._folder / os.urandom(6).hex(), path.name))
        copy = self._private_copy(data, path.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            copy.rename(path)
        except OSError:
            if not path.exists():  # If it exists, another run has just brought it.
                raise
        return str(path)

    def bring_all(self, value: Value) -> None:
        """Bring all the data that the plain paths in a value lead to."""
        found = (data for part in value.walk() if part.codec == PATHS for data in part.parts[1:])
        for data in {self.path(each): each for each in found}.values():
            self.bring(data)

    def spelled(self, value: Value, *, in_files: bool = False) -> Value:
        """Put the paths of the copies into what reports show of a value. Nothing is unpickled.

        With `in_files`, tables and arrays get them too.
        """

        def spell(part: Value) -> Value | None:
            return self._spelled(part, in_files) if part.codec == PATHS else None

        return trees.rebuilt(value, spell, "")

    def _spelled(self, value: Value, in_files: bool) -> Value:
        from stepwell.store.encoding.codecs import rewritten_file
        from stepwell.store.encoding.paths import put_back, with_paths

        inner = value.parts[0]
        paths = dict(zip(value.keys, map(self.path, value.parts[1:]), strict=True))
        quoted = {token: serial.dumps(path).decode()[1:-1] for token, path in paths.items()}
        if inner.codec == JSON:
            text = _read(inner, self._objects).decode()
            return trees.json_value(with_paths(text, quoted).encode(), "")
        inner = replace(inner, shown=with_paths(inner.shown, quoted))
        if in_files:
            data = rewritten_file(
                inner.codec, lambda: _read(inner, self._objects), lambda t: put_back(t, paths)
            )
            if data is not None:
                return replace(inner, blob=data, object="")
        return inner

    def _holds(self, path: Path, data: Value) -> bool:
        files = self._local_files
        there = files.folder(path) if data.codec == DIR else files.file(path)
        return there.keys == data.keys and all(
            found.size == stored.size if is_remote(stored) else found.own == stored.own
            for found, stored in zip(there.parts or [there], data.parts or [data], strict=True)
        )


class Values:
    """The link between value trees and the stored objects that hold their large leaves."""

    def __init__(self, objects: Objects, paths: PathCopies) -> None:
        self._objects = objects
        self._paths = paths

    def adopt(self, value: Value, folder: Path) -> None:
        """Store the objects that a packer left in its folder."""
        for digest in encoded_objects(value):
            if os.path.exists(path := folder / digest):
                self._objects.put_file(path, digest, consume=True)

    def of_bytes(self, data: bytes) -> Value:
        """Make a value that embeds the bytes if they are few, and else names their object."""
        from stepwell.store.encoding.packer import INLINE_BYTES

        if len(data) <= INLINE_BYTES:
            return Value("bytes", digest_bytes(data), blob=data)
        return self.object_of(data)

    def object_of(self, data: bytes) -> Value:
        """Store the bytes as an object, and make a value that names it."""
        digest = self._objects.put(data)
        return Value("bytes", digest, object=digest, size=len(data))

    def read_bytes(self, value: Value) -> bytes:
        """Return the bytes of a leaf, wherever they lie."""
        return _read(value, self._objects)

    def embeddable(self, value: Value) -> Value:
        """Make the value fit for a record: free of credentials, and a manifest if it is large."""
        value = trees.without_secrets(value)
        return value if len(serial.dumps(value)) <= _EMBEDDED_BYTES else self.manifest(value)

    def manifest(self, value: Value) -> Value:
        """Store the tree itself as an object, and return a small value that stands for it."""
        data = serial.dumps(value)
        manifest = self._objects.put(data)
        return Value(
            MANIFEST, value.digest, summary=trees.summary(value), object=manifest, size=len(data)
        )

    def expanded(self, value: Value) -> Value:
        """Return the tree that a manifest stands for, and any other value as it is."""
        return _expanded(value, self._objects)

    def load(self, value: Value, live: Callable[[Value], object]) -> Any:
        """Turn the value into Python objects. `live` makes those for files and folders."""
        from stepwell.store.encoding.packer import unpack

        value = self.expanded(value)
        self._objects.bring(encoded_objects(value))
        return unpack(value, self._objects.local, live, self._paths.bring)

    def shown(self, value: Value) -> object:
        """Return the value as plain data, describing what JSON can't hold. Nothing is unpickled."""
        value = self.expanded(value)
        if value.codec == PATHS:
            value = self._paths.spelled(value)
        if value.codec == JSON:
            return from_json(self.read_bytes(value))
        if value.codec in (LIST, TUPLE):
            return [self.shown(part) for part in value.parts]
        if value.codec == DICT:
            return {key: self.shown(part) for key, part in value.entries()}
        return serial.loads(value.shown.encode(), object) if value.shown else trees.summary(value)
