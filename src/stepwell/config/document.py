"""Reading a YAML file into a typed structure, with errors that give the line."""

import codecs
import re
import typing
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from stepwell.model.errors import UsageError
from stepwell.model.names import suggest

T = TypeVar("T")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        encoding = next((e for mark, e in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
        if encoding == "utf-8-sig" and b"\0" in data[:2]:
            encoding = "utf-16-le" if data[0] else "utf-16-be"
        return data.decode(encoding)
    except OSError as error:
        raise UsageError(f"it can't be read: {error.strerror}", "", str(path)) from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError("this isn't UTF-8", "Save the file as UTF-8.", f"{path}:{line}") from None


def read_document(path: Path, kind: type[T]) -> T:
    try:
        document = YAML(typ="rt").load(_text_of(path))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(
            f"this isn't valid YAML: {problem.partition(' with value')[0]}",
            "Indent with spaces, give each key once, and quote text that has { } or ': ' in it.",
            f"{path}:{mark.line + 1}" if mark else str(path),
        ) from None
    return typing.cast(T, _Reader(path).convert(document, kind, "the file", 1))


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def convert(self, node: Any, kind: Any, name: str, line: int) -> object:
        options = [each for each in typing.get_args(kind) if each is not type(None)]
        if len(options) == 1 and type(None) in typing.get_args(kind):
            return None if node is None else self.convert(node, options[0], name, line)
        is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
        if not is_struct and typing.get_origin(kind) is not dict:
            return self._leaf(node, kind, name, line)
        if node is not None and not hasattr(node, "items"):
            raise self._error(f"{name} must hold `key: value` lines", "", line)
        fields = {f.name: f.type for f in msgspec.structs.fields(kind)} if is_struct else {}
        converted = {}
        for key, value in (node or {}).items():
            # Keys that a merge (`<<`) brought in have no line of their own.
            at = (node.lc.data or {}).get(key, [line - 1])[0] + 1
            if is_struct and key not in fields:
                raise self._error(
                    f"'{key}' isn't a key here", suggest(str(key), fields, "keys"), at
                )
            inner = fields[key] if is_struct else options[1]
            converted[str(key)] = self.convert(value, inner, f"'{key}'", at)
        return kind(**converted) if is_struct else converted

    def _leaf(self, node: Any, kind: Any, name: str, line: int) -> object:
        if node is None and typing.get_origin(kind) is list:
            return []
        try:
            return msgspec.convert(_plain(node), kind, strict=False)
        except msgspec.ValidationError as error:
            if typing.get_origin(kind) is typing.Literal:
                hint = suggest(str(node), typing.get_args(kind), "choices")
            else:
                hint = re.sub(r" - at `\$.*", "", str(error)) + "."
            raise self._error(f"{name} can't be {_plain(node)!r}", hint, line) from None

    def _error(self, message: str, hint: str, line: int) -> UsageError:
        return UsageError(message, hint, f"{self._path}:{line}")


def _plain(node: Any) -> object:
    """Without the subclasses in which ruamel keeps comments and styles."""
    if isinstance(node, dict):
        return {str(key): _plain(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_plain(value) for value in node]
    return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)
