"""Plain paths in a value, which lead into data that will lie elsewhere for the next step.

They are stored with a token in place of the data's own path, and the data goes with the value.
"""

import io
import os
import pickle
import re
from collections.abc import Callable
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from msgspec.structs import replace

from stepwell.fingerprint.files import digest_bytes
from stepwell.fingerprint.values.names import lineage, per_class
from stepwell.libraries import traits_of
from stepwell.model.urls import CLOUD_OF_SCHEME, is_url, scheme_of, without_credentials
from stepwell.model.values import ARGUMENT, IN_PROJECT, Value

_TOKEN = re.compile(r"/\{stepwell:[0-9a-f]{16}\}")
# This stands for the output folder of the step that gave the value.
OWN_TOKEN = "/{stepwell:0000000000000000}"
# This starts the name of a folder in which private copies lie, each under its own folder names.
COPIES = "copies-"
_BELOW_COPIES = re.compile(rf".*/{COPIES}[0-9a-f]{{8,}}/[^/]+/(.+)", re.DOTALL)
_NAME_GOES_ON = re.compile(r"[\w.-]")
_FEW_PREFIXES = 8
_LONGEST_NAME = 200
_MOST_NAMED = 1000
# These objects of Stepwell's stand for data or code, and their texts are no plain paths.
_KEPT = {"stepwell.Data", "stepwell.Reference", "stepwell.Listing", "stepwell.Definition"}

Change = Callable[[str], str]
Rewrite = Callable[[Any], Any]


def token_of(data: Value) -> str:
    """Return what stands for the path of a file or folder. It is itself an absolute path."""
    identity = f"{data.digest} {without_credentials(data.where)}"
    return f"/{{stepwell:{digest_bytes(identity.encode(errors='surrogatepass'))[:16]}}}"


def relative_place(data: Value) -> str:
    """Return what the path of a copy ends with: the folders that the data lies in, and its name."""
    where = without_credentials(data.where)
    if is_url(where):
        host, _, path = where.partition("://")[2].partition("/")
        is_literal = scheme_of(where) in CLOUD_OF_SCHEME
        where = f"{host.replace(':', '_')}/{path if is_literal else re.split('[?#]', path)[0]}"
    folders = where.rstrip("/").split("/")[: -1 - data.name.count("/")]
    usable = (os.fsdecode(os.fsencode(each)[:_LONGEST_NAME]) for each in folders)
    return "/".join([*(each for each in usable if each not in ("", ".", "..")), data.name])


def below_copies(path: str) -> str:
    """Return the part of a path into a private copy that is the same in every run, or ""."""
    return found[1] if (found := _BELOW_COPIES.match(path)) else ""


class Anchors:
    """The files and folders whose local paths a process knows, and that a value may point into."""

    def __init__(self) -> None:
        self._by_path: dict[str, tuple[str, Value]] = {}
        self._lengths: set[int] = set()
        self._starts: list[str] | None = []

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def __contains__(self, path: str) -> bool:
        return path in self._by_path

    def add(self, path: str, token: str, data: Value) -> None:
        for spelling in {path, os.path.realpath(path)} if os.path.isabs(path) else {path}:
            self._by_path[spelling] = token, data
            self._lengths.add(len(spelling))
        self._starts = None

    @property
    def starts(self) -> list[str]:
        """Return a few texts, one of which each of the paths starts with."""
        if self._starts is None:
            paths = list(self._by_path)
            self._starts = paths if len(paths) <= _FEW_PREFIXES else _common_starts(paths)
        return self._starts

    def taken_out(self, value: object) -> tuple[object, dict[str, Value]]:
        """Return a copy of the value with tokens for these paths, and the data by token."""
        used: dict[str, Value] = {}
        named: dict[str, dict[str, None]] = {}
        start = re.compile("|".join(map(re.escape, self.starts)))
        lengths = sorted(self._lengths, reverse=True)

        def change(text: str) -> str:
            pieces: list[str] = []
            done = position = 0
            while found := start.search(text, position):
                at, position = found.start(), found.start() + 1
                if at and _NAME_GOES_ON.match(text, at - 1):
                    continue
                for end in (at + length for length in lengths if at + length <= len(text)):
                    if text[at:end] in self._by_path and not _NAME_GOES_ON.match(text, end):
                        token, used[token] = self._by_path[text[at:end]]
                        named.setdefault(token, {})[text[end:].strip("/")] = None
                        pieces += text[done:at], token
                        done = position = end
                        break
            return "".join([*pieces, text[done:]]) if pieces else text

        relocated = rewritten(value, change)
        for token, data in used.items():
            if data.codec == ARGUMENT:  # The monitor looks whether the task has edited these.
                used[token] = replace(data, keys=list(named[token]))
            elif data.place == "." and data.codec == IN_PROJECT:  # A job needs only these of it.
                names = named[token]
                tops = (name.partition("/")[0] for name in names)
                used[token] = replace(
                    data, texts=sorted({*(names if len(names) < _MOST_NAMED else tops)} - {""})
                )
        return relocated, used


def _common_starts(paths: list[str]) -> list[str]:
    by_top: dict[str, list[str]] = {}
    for path in paths:
        by_top.setdefault(path.strip("/").partition("/")[0], []).append(path)
    return [os.path.commonprefix(each) for each in by_top.values()]  # noqa: RUF071


def with_paths(text: str, paths: dict[str, str]) -> str:
    return _TOKEN.sub(lambda token: paths.get(token[0], token[0]), text)


def put_back(value: object, paths: dict[str, str]) -> Any:
    """Return a copy of the value with a path for each token."""
    return rewritten(value, lambda text: with_paths(text, paths))


def rewritten(value: object, change: Change) -> Any:
    """Return a copy with every text changed, wherever it is. What holds no text isn't copied."""
    if type(value) is str:
        return change(value)
    from stepwell.store.encoding.pickler import ValuePickler

    replacements: list[object] = []
    positions: dict[int, tuple[int, object]] = {}

    def inner(part: object) -> Any:
        return rewritten(part, change)

    class Rewriter(ValuePickler):
        """Walks the value as pickle does, and sets each changed part aside."""

        def persistent_id(self, part: Any) -> int | None:
            new: object
            if type(part) is str:
                if "/" not in part or (new := change(part)) == part:
                    return None
            elif id(part) in positions:
                return positions[id(part)][0]
            elif (rewrite := _rewriter(type(part))) and (new := rewrite(part, inner)) is not None:
                positions[id(part)] = len(replacements), part
            else:
                return None
            replacements.append(new)
            return len(replacements) - 1

    class Restorer(pickle.Unpickler):
        """Rebuilds the value around the parts that were set aside."""

        def persistent_load(self, position: int) -> object:
            return replacements[position]

    Rewriter(buffer := io.BytesIO(), lambda _: None).dump(value)
    buffer.seek(0)
    return Restorer(buffer).load()


def _itself(value: object, _: Rewrite) -> object:
    return value


@per_class
def _rewriter(kind: type) -> Callable[[Any, Rewrite], object] | None:
    """Return how to rewrite an object whose texts pickle wouldn't show, or mustn't see."""
    if issubclass(kind, PurePath):
        return lambda path, rewrite: kind(rewrite(str(path)))
    if issubclass(kind, type | ModuleType) or not _KEPT.isdisjoint(lineage(kind)):
        return _itself
    if kind is FunctionType:
        return lambda function, _: None if function.__closure__ else function
    return traits_of(kind).rewrite
