"""From live objects to values and back. Large pieces become files named by their digests."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import islice
from pathlib import Path, PurePath
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

from stepwell.fingerprint.files import digest_bytes, digest_file
from stepwell.fingerprint.values.plain import from_json, plain_json
from stepwell.model import serial
from stepwell.model.errors import UnhashableError
from stepwell.model.urls import is_url
from stepwell.model.values import DICT, JSON, LINKED, LIST, PATHS, TUPLE, Selector, Value
from stepwell.store import trees
from stepwell.store.encoding import splitting

if TYPE_CHECKING:
    from stepwell.fingerprint.values.digest import ValueDigest
    from stepwell.store.encoding.paths import Anchors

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


def _described(value: object) -> str:
    from stepwell.store.encoding import codecs

    return codecs.describe(value)


def _shown(value: object) -> str:
    from stepwell.store.encoding import codecs

    try:
        shown = serial.dumps(codecs.jsonable(value))
    except ValueError:
        return ""
    return shown.decode() if len(shown) <= _SHOWN_BYTES else ""


def _digest_value(
    value: object, root: str, substitute: Callable[[object], str | None], sought: Sequence[str] = ()
) -> "ValueDigest":
    from stepwell.fingerprint.values.digest import digest_value

    return digest_value(value, root=root, substitute=substitute, secrets=sought, stored=True)


class _Contents:
    """Notes what a digest meets in a leaf, partly in the leaf's value."""

    def __init__(self, external: External, packed: Value) -> None:
        from stepwell.authoring.definitions import Definition
        from stepwell.fingerprint.generators import generator_object
        from stepwell.fingerprint.values import buffers, names

        self._definition, self._generator = Definition, generator_object
        self._buffers, self._names = buffers, names
        self._external = external
        self._packed = packed
        self._found: dict[int, tuple[int, object]] = {}
        self.steps: list[object] = []
        self.generators: dict[int, object] = {}
        self.arrays: dict[int, object] = {}

    def index_of(self, part: object) -> int | None:
        if id(part) not in self._found and (outside := self._external(part)) is not None:
            self._found[id(part)] = len(self._found), part
            self._packed.parts.append(outside)
        return self._found[id(part)][0] if id(part) in self._found else None

    def substitute(self, part: object) -> str | None:
        packed, names = self._packed, self._names
        packed.texts += _paths_in(part)[: _MAX_TEXTS - len(packed.texts)]
        if isinstance(part, self._definition) and part._importable():
            self.steps.append(part)
            return f"{names.portable_name(part.__module__)}.{part.__qualname__}"
        if isinstance(part, ModuleType) and names.origin(part.__name__) == "project":
            packed.definitions.append((names.portable_name(part.__name__), ""))
            return f"module {names.portable_name(part.__name__)}"
        if id(part) not in self.generators and (generator := self._generator(part)):
            self.generators[id(part)] = part
            packed.generators.append(digest_bytes(repr(generator.state()).encode())[:16])
        if self._buffers.is_buffer(type(part)):
            self.arrays[id(part)] = part
        index = self.index_of(part)
        return None if index is None else f"part {index}"

    def layout(self) -> list[object]:
        return self._buffers.layout(list(self.arrays.values()))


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
        self.anchors: Anchors | None = None  # the data that plain paths in a value may lead into
        # Lambdas and local classes, whose names don't lead back to them.
        self.anonymous: dict[tuple[str, str], list[object]] = {}
        self.generators: list[object] = []  # the random ones, once for each leaf that holds them

    def pack(self, value: Any, depth: int = 0) -> Value:
        if (data := plain_json(value)) is not None:
            if self.anchors and any(trees.spells_root(data, each) for each in self.anchors.starts):
                return self._with_paths(value, depth) or self._plain(data)
            return self._plain(data)
        if (outside := self._external(value)) is not None:
            return outside
        if splitting.can_split(value, depth, self.is_external, wiring=not self._open_formats):
            parts = [self.pack(member, depth + 1) for member in splitting.members(value)]
            keys = list(value) if type(value) is dict else []
            return trees.combined(_CONTAINERS[type(value)], parts, self._root, keys)
        return self._leaf(value)

    def pack_together(self, members: tuple[object, ...], common: int) -> list[Value]:
        """Values that share objects. A task gets the first `common`, and at most one other."""
        from stepwell.fingerprint.code.kinds import texts_in
        from stepwell.fingerprint.values.digest import digest_links

        group, linked = self._leaf(members), []
        is_told_apart = group.codec != PATHS and not group.unhashable
        if is_told_apart:
            # Each digest then stays the same when a member that its task doesn't get changes.
            contents = _Contents(self._external, Value(""))
            links = digest_links(members, common, root=self._root, substitute=contents.substitute)
            links = [trees.digest_of(each, contents.layout()) for each in links]
        for position, member in enumerate(members):
            value = Value(LINKED, summary=_described(member), parts=[group], shown=_shown(member))
            value.path = [("item", position)]
            value.texts = [t for t in texts_in(member) if is_url(t) or _paths_in((t,))][:_MAX_TEXTS]
            if is_told_apart:
                substitute = _Contents(self._external, Value("")).substitute
                own = _digest_value(member, self._root, substitute).digest
                value.own = trees.digest_of(own, links[position])
            else:
                value.keys = [str(position)]
            linked.append(trees.sealed(value))
        return linked

    def close(self) -> None:
        if self._sink:
            self._sink.close()
            self._sink = None

    def is_external(self, value: object) -> bool:
        return self._external(value) is not None

    def _with_paths(self, value: object, depth: int | None) -> Value | None:
        """The value with the data that its paths lead into. Without a depth it is one leaf."""
        assert self.anchors
        try:
            relocated, used = self.anchors.taken_out(value)
        except Exception:  # it can't be pickled, and storing it will say why
            return None
        if not used:
            return None
        anchors, self.anchors = self.anchors, None
        try:
            inner = self._leaf(relocated) if depth is None else self.pack(relocated, depth)
        finally:
            self.anchors = anchors
        tokens = sorted(used)
        return trees.sealed(
            Value(PATHS, parts=[inner, *map(used.__getitem__, tokens)], keys=tokens)
        )

    def _plain(self, data: bytes) -> Value:
        self.contains_root = self.contains_root or trees.spells_root(data, self._root)
        value = trees.json_value(data, self._root)
        if len(data) > INLINE_BYTES:
            value.summary, value.text = trees.summary(value), ""
            value.object, value.size = digest_bytes(data), len(data)
            (self._folder / value.object).write_bytes(data)
        return value

    def _leaf(self, value: object) -> Value:
        packed = Value("", summary=_described(value))
        contents = _Contents(self._external, packed)
        if not self._digest_array(value, packed):
            sought = self.anchors.starts if self.anchors else ()
            try:
                digested = _digest_value(value, self._root, contents.substitute, sought)
            except UnhashableError as error:
                packed.own, packed.unhashable = os.urandom(32).hex(), error.message
                digested = None
            may_have_paths = digested.contains_secret if digested else bool(sought)
            if may_have_paths and (with_paths := self._with_paths(value, None)):
                return with_paths
            if digested:
                self._take_digest(digested, contents, packed)
        if not packed.object:
            self._encode(value, packed, contents)
        packed.shown = _shown(value)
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

    def _take_digest(self, digested: "ValueDigest", contents: _Contents, packed: Value) -> None:
        from stepwell.fingerprint.values import names

        layout = contents.layout()
        packed.own = trees.digest_of(digested.digest, layout) if layout else digested.digest
        self.generators += contents.generators.values()
        packed.modules = [m for m in sorted(digested.modules) if names.origin(m) == "library"]
        self.contains_root = self.contains_root or digested.contains_root
        for definition in (*digested.definitions, *contents.steps):
            module = names.module_of(definition)
            if names.origin(module) == "project":
                name = names.portable_name(module), getattr(definition, "__qualname__", "")
                if not names.is_importable(definition):
                    name = name[0], f"{name[1]}#{packed.own[:16]}"
                    self.anonymous.setdefault(name, []).append(definition)
                packed.definitions.append(name)

    def _encode(self, value: object, packed: Value, contents: _Contents) -> None:
        from stepwell.store.encoding import codecs, pickling

        # One file serves all small values, as each new path would be a watched call.
        sink = self._sink = self._sink or open(self._sink_path, "w+b")  # noqa: SIM115
        sink.seek(0)
        sink.truncate()
        arrays = list(contents.arrays.values())
        if self._open_formats:
            packed.codec = codecs.encode(value, sink, external=contents.index_of, arrays=arrays)
        else:
            packed.codec = "pickle"
            pickling.dump(value, sink, contents.index_of, arrays)
        if packed.unhashable:  # no digest has looked at its texts
            sink.seek(0)
            overlap = b""
            while block := sink.read(1 << 24):
                self.contains_root |= trees.spells_root(overlap + block, self._root)
                overlap = block[-8192:]
        size = sink.seek(0, os.SEEK_END)
        if size <= INLINE_BYTES:
            sink.seek(0)
            packed.blob = sink.read()
            return
        self.close()
        packed.object, packed.size = digest_file(self._sink_path), size
        self._sink_path.replace(self._folder / packed.object)


def select(value: Any, selector: Selector) -> Any:
    kind, key = selector
    if kind == "field":
        return getattr(value, str(key))
    return value[slice(*key) if isinstance(key, list) else key]


def unpack(
    value: Value,
    locate: Callable[[str], Path],
    live: Callable[[Value], object],
    path_of: Callable[[Value], str] | None = None,
    groups: dict[str, object] | None = None,
) -> Any:
    """A private copy. `live` makes the objects that `external` stood for.

    `path_of` tells where the data lies that plain paths lead into. `groups` keeps the linked
    values, for those that are loaded with this one.
    """
    if value.codec == JSON:
        return from_json(value.text.encode() or locate(value.object).read_bytes())
    groups = {} if groups is None else groups
    inner = partial(unpack, locate=locate, live=live, path_of=path_of, groups=groups)
    if value.codec == LINKED:
        if value.link not in groups:
            groups[value.link] = inner(value.parts[0])
        else:
            for data in value.data():  # the caller counts them
                live(data)
        return reduce(select, value.path, groups[value.link])
    if value.codec == PATHS:
        from stepwell.store.encoding.paths import put_back

        paths = zip(value.keys, map(path_of, value.parts[1:]), strict=True) if path_of else ()
        return put_back(inner(value.parts[0]), dict(paths))
    if value.codec not in (LIST, TUPLE, DICT) and not is_encoded(value):
        return live(value)
    parts = list(map(inner, value.parts))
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
