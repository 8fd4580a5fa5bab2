"""From live objects to values and back. Large pieces become files named by their digests."""

import io
import os
import sys
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, BinaryIO

from stepwell.fingerprint.files import digest_bytes, digest_file
from stepwell.fingerprint.values.plain import from_json, plain_json
from stepwell.model import serial
from stepwell.model.errors import UnhashableError
from stepwell.model.values import DICT, JSON, LIST, TUPLE, Value
from stepwell.store import trees
from stepwell.store.encoding import splitting

INLINE_BYTES = 2048
_CONTAINERS: dict[type, str] = {list: LIST, tuple: TUPLE, dict: DICT}
_SHOWN_BYTES = 16_000
_MAX_TEXTS = 1000

External = Callable[[object], Value | None]


def _paths_in(part: object) -> list[str]:
    """A path itself, or the fields of a settings object that name files."""
    if isinstance(part, PurePath):
        return [str(part)]
    fields = part if isinstance(part, tuple) else getattr(part, "__dict__", {}).values()
    texts = [
        text
        for text in islice(fields, splitting.MAX_PARTS)
        if type(text) is str and len(text) < 1024
    ]
    return [text for text in texts if os.path.lexists(text)]


class Packer:
    """`external` turns the objects that the caller stores by itself, such as files, into values."""

    def __init__(
        self, root: str, folder: Path, external: External, *, open_formats: bool = True
    ) -> None:
        self._root = root
        self._folder = folder
        self._external = external
        self._open_formats = open_formats
        self._sink: BinaryIO | None = None
        self._sink_path = folder / f"packing-{os.urandom(6).hex()}"
        self.contains_root = False
        # Lambdas and local classes, whose names don't lead back to them.
        self.anonymous: dict[tuple[str, str], list[object]] = {}
        self.generators: list[object] = []  # the random ones, once for each leaf that holds them

    def pack(self, value: Any, depth: int = 0) -> Value:
        if (data := plain_json(value)) is not None:
            return self._plain(data)
        if (outside := self._external(value)) is not None:
            return outside
        if splitting.can_split(value, depth, self._is_external, wiring=not self._open_formats):
            parts = [self.pack(member, depth + 1) for member in splitting.members(value)]
            keys = list(value) if type(value) is dict else []
            return trees.combined(_CONTAINERS[type(value)], parts, self._root, keys)
        return self._leaf(value)

    def pack_items(self, items: Iterable[object]) -> Value:
        """A list that is split whatever its length."""
        return trees.sealed(Value(LIST, parts=[self.pack(item) for item in items]))

    def close(self) -> None:
        if self._sink:
            self._sink.close()
            self._sink = None

    def _is_external(self, value: object) -> bool:
        return self._external(value) is not None

    def _plain(self, data: bytes) -> Value:
        self.contains_root = self.contains_root or trees.spells_root(data, self._root)
        value = trees.json_value(data, self._root)
        if len(data) > INLINE_BYTES:
            value.summary, value.text = trees.summary(value), ""
            value.object, value.size = digest_bytes(data), len(data)
            (self._folder / value.object).write_bytes(data)
        return value

    def _leaf(self, value: object) -> Value:
        from stepwell.store.encoding import codecs

        found: dict[int, tuple[int, object]] = {}
        packed = Value("", summary=codecs.describe(value))

        def index_of(part: object) -> int | None:
            if id(part) not in found and (outside := self._external(part)) is not None:
                found[id(part)] = len(found), part
                packed.parts.append(outside)
            return found[id(part)][0] if id(part) in found else None

        if not self._digest_array(value, packed):
            self._digest(value, packed, index_of)
        if not packed.object:
            self._encode(value, packed, index_of)
        try:
            shown = serial.dumps(codecs.jsonable(value))
            packed.shown = shown.decode() if len(shown) <= _SHOWN_BYTES else ""
        except ValueError:
            packed.shown = ""
        return trees.sealed(packed)

    def _digest_array(self, value: object, packed: Value) -> bool:
        """A shortcut for large arrays, which most often stores them as well."""
        if type(value).__name__ != "ndarray" or "numpy" not in sys.modules:
            return False
        from stepwell.store.encoding import arrays

        if not arrays.is_large_and_plain(value):
            return False
        self.close()
        path = self._sink_path if self._open_formats else None
        digest, is_written = arrays.digest_array(value, path)
        packed.own, packed.modules = trees.digest_of("npy", digest), ["numpy"]
        if is_written:
            packed.codec, packed.object, packed.size = "npy", digest, self._sink_path.stat().st_size
            self._sink_path.replace(self._folder / digest)
        return True

    def _digest(
        self, value: object, packed: Value, index_of: Callable[[object], int | None]
    ) -> None:
        from stepwell.authoring.definitions import Definition
        from stepwell.fingerprint.generators import generator_object
        from stepwell.fingerprint.values import names
        from stepwell.fingerprint.values.digest import digest_value

        steps: list[object] = []
        generators: dict[int, object] = {}

        def substitute(part: object) -> str | None:
            packed.texts += _paths_in(part)[: _MAX_TEXTS - len(packed.texts)]
            if isinstance(part, Definition) and part._importable():
                steps.append(part)
                return f"{names.portable_name(part.__module__)}.{part.__qualname__}"
            if isinstance(part, ModuleType) and names.origin(part.__name__) == "project":
                packed.definitions.append((names.portable_name(part.__name__), ""))
                return f"module {names.portable_name(part.__name__)}"
            if id(part) not in generators and (generator := generator_object(part)):
                generators[id(part)] = part
                packed.generators.append(digest_bytes(repr(generator.state()).encode())[:16])
            index = index_of(part)
            return None if index is None else f"part {index}"

        try:
            digested = digest_value(value, root=self._root, substitute=substitute, stored=True)
        except UnhashableError as error:
            packed.own, packed.unhashable = os.urandom(32).hex(), error.message
            return
        packed.own = digested.digest
        self.generators += generators.values()
        packed.modules = [m for m in sorted(digested.modules) if names.origin(m) == "library"]
        self.contains_root = self.contains_root or digested.contains_root
        for definition in (*digested.definitions, *steps):
            module = names.module_of(definition)
            if names.origin(module) == "project":
                name = names.portable_name(module), getattr(definition, "__qualname__", "")
                if not names.is_importable(definition):
                    name = name[0], f"{name[1]}#{packed.own[:16]}"
                    self.anonymous.setdefault(name, []).append(definition)
                packed.definitions.append(name)

    def _encode(
        self, value: object, packed: Value, index_of: Callable[[object], int | None]
    ) -> None:
        from stepwell.store.encoding import codecs, pickling

        # One file serves all small values, as each new path would be a watched call.
        sink = self._sink = self._sink or open(self._sink_path, "w+b")  # noqa: SIM115
        sink.seek(0)
        sink.truncate()
        if self._open_formats:
            packed.codec = codecs.encode(value, sink, external=index_of)
        else:
            packed.codec = "pickle"
            pickling.dump(value, sink, index_of)
        size = sink.seek(0, os.SEEK_END)
        if size <= INLINE_BYTES:
            sink.seek(0)
            packed.blob = sink.read()
            return
        self.close()
        packed.object, packed.size = digest_file(self._sink_path), size
        self._sink_path.replace(self._folder / packed.object)


def unpack(value: Value, locate: Callable[[str], Path], live: Callable[[Value], object]) -> Any:
    """A private copy. `live` makes the objects that `external` stood for."""
    if value.codec == JSON:
        return from_json(value.text.encode() or locate(value.object).read_bytes())
    if value.codec not in (LIST, TUPLE, DICT) and not is_encoded(value):
        return live(value)
    parts = [unpack(part, locate, live) for part in value.parts]
    if value.codec == DICT:
        return dict(zip(value.keys, parts, strict=True))
    if value.codec in (LIST, TUPLE):
        return parts if value.codec == LIST else tuple(parts)
    from stepwell.store.encoding import codecs

    with open(locate(value.object), "rb") if value.object else io.BytesIO(value.blob) as source:
        return codecs.decode(value.codec, source, external=parts.__getitem__)


def is_encoded(value: Value) -> bool:
    """Whether a codec wrote the value, as opposed to a file that is stored as it is."""
    return bool(value.summary) and bool(value.blob or value.object or value.codec == "bytes")
