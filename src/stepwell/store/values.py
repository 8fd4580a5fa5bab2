"""Values in the store: saving their objects, loading them, and showing them without loading."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stepwell.fingerprint.files import digest_bytes
from stepwell.fingerprint.values.plain import from_json
from stepwell.model import serial
from stepwell.model.names import StepIds, folder_name
from stepwell.model.values import (
    DICT,
    DIR,
    FILE,
    HELD,
    JSON,
    LINKED,
    LIST,
    MANIFEST,
    PATHS,
    TUPLE,
    Value,
)
from stepwell.store import trees
from stepwell.store.encoding.packing import INLINE_BYTES, unpack
from stepwell.store.kept_paths import KeptPaths
from stepwell.store.objects import Objects

_EMBEDDED_BYTES = 16_000


def objects_of(value: Value) -> dict[str, int]:
    return {part.object: part.size for part in value.walk() if part.object}


def encoded_objects(value: Value) -> list[str]:
    """The objects that loading reads. Files are fetched only when they are opened."""
    if value.codec in (FILE, DIR):
        return []
    inner = [digest for part in value.parts for digest in encoded_objects(part)]
    return [value.object, *inner] if value.object else inner


def _distinct(keys: list[str]) -> list[str]:
    """A file's name for each key. One that had to be changed gives way to the others."""
    names = StepIds()
    names.reserve(key for key in keys if folder_name(key) == key)
    return [key if folder_name(key) == key else names.next(key) for key in keys]


def as_files(value: Value, stem: str = "value") -> Iterator[tuple[str, Value]]:
    """The value as files, by their relative paths."""
    if value.codec == FILE:
        yield (value.name if stem == "value" else f"{stem}/{value.name}"), value
    elif value.codec == DIR:
        prefix = "" if stem == "value" else f"{stem}/"
        entries = zip(value.keys, value.parts, strict=True)
        yield from ((prefix + path, part) for path, part in entries if part.codec == FILE)
    elif value.codec in (LIST, TUPLE, DICT):
        names = value.keys or map(str, range(len(value.parts)))
        for name, part in zip(_distinct(list(names)), value.parts, strict=True):
            yield from as_files(part, f"{stem}/{name}")
    elif value.codec in (LINKED, PATHS):
        yield from as_files(value.parts[0], stem)
    elif value.codec != HELD:
        from stepwell.store.encoding import codecs

        yield stem + (".json" if value.codec == JSON else codecs.extension(value.codec)), value


class Values:
    def __init__(self, objects: Objects, paths: KeptPaths) -> None:
        self._objects = objects
        self._paths = paths

    def adopt(self, value: Value, folder: Path) -> None:
        """Store the objects that a packer left in its folder."""
        for digest in encoded_objects(value):
            if os.path.exists(path := folder / digest):
                self._objects.put_file(path, digest, consume=True)

    def of_bytes(self, data: bytes) -> Value:
        if len(data) <= INLINE_BYTES:
            return Value("bytes", digest_bytes(data), blob=data)
        return self.object_of(data)

    def object_of(self, data: bytes) -> Value:
        digest = self._objects.put(data)
        return Value("bytes", digest, object=digest, size=len(data))

    def read_bytes(self, value: Value) -> bytes:
        return self._objects.get(value.object) if value.object else value.blob

    def embeddable(self, value: Value) -> Value:
        """The value, or if it has many parts a manifest of them."""
        value = trees.without_secrets(value)
        return value if len(serial.dumps(value)) <= _EMBEDDED_BYTES else self.manifest(value)

    def manifest(self, value: Value) -> Value:
        data = serial.dumps(value)
        manifest = self._objects.put(data)
        return Value(
            MANIFEST, value.digest, summary=trees.summary(value), object=manifest, size=len(data)
        )

    def expanded(self, value: Value) -> Value:
        if value.codec == MANIFEST:
            return serial.loads(self._objects.get(value.object), Value)
        return value

    def load(self, value: Value, live: Callable[[Value], object]) -> Any:
        value = self.expanded(value)
        self._objects.bring(encoded_objects(value))
        return unpack(value, self._objects.local, live, self._paths.bring)

    def shown(self, value: Value) -> object:
        """The value where JSON can hold it, else a short description. Never unpickles."""
        value = self.expanded(value)
        if value.codec == PATHS:
            value = self._paths.spelled(value)
        if value.codec == JSON:
            return from_json(value.text.encode() or self._objects.get(value.object))
        if value.codec in (LIST, TUPLE):
            return [self.shown(part) for part in value.parts]
        if value.codec == DICT:
            return {key: self.shown(p) for key, p in zip(value.keys, value.parts, strict=True)}
        return serial.loads(value.shown.encode(), object) if value.shown else trees.summary(value)
