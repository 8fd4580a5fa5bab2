"""Converting a pipeline's parameters by their annotations."""

import dataclasses
import enum
import inspect
import os
import types
import typing
from collections import abc
from collections.abc import Mapping
from datetime import date, time, timedelta
from pathlib import PurePath
from typing import Any

import msgspec

from stepwell.authoring.annotations import UNKNOWN, evaluated
from stepwell.authoring.binding import named_parameters, takes_any_keyword
from stepwell.authoring.data import Data
from stepwell.authoring.definitions import Definition
from stepwell.loading import literals
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.units import to_seconds

_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_COLLECTIONS = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection)
_JSON_EXAMPLE = """'{"rate": 0.5}'"""
_EXAMPLES: dict[object, str] = {
    "int": "a whole number, such as 3",
    "float": "a number, such as 0.5",
    "int | float": "a number, such as 0.5",
    "bool": "true or false",
    "date": "a date, such as 2025-01-31",
    "datetime": "a time, such as 2025-01-31T09:00:00",
    "timedelta": "a length of time, such as 12h",
}


def convert_params(pipeline: Definition, given: Mapping[str, object]) -> dict[str, object]:
    """Every parameter's value, defaults included."""
    signature, where = pipeline._signature, pipeline._where
    known = named_parameters(signature)
    for name in given:
        if name not in known and not takes_any_keyword(signature):
            hint = suggest(name, known, "parameters")
            whole, _, entry = name.partition(".")
            if whole in known:
                hint = f"""Give all of it as JSON: -p '{whole}={{"{entry}": ...}}'."""
            raise UsageError(f"'{pipeline.name}' has no parameter '{name}'", hint, where)
    values: dict[str, object] = {}
    for name in dict.fromkeys([*known, *given]):
        parameter = signature.parameters[name] if name in known else None
        default = parameter.default if parameter else inspect.Parameter.empty
        kind = evaluated(parameter.annotation, pipeline.__wrapped__) if parameter else UNKNOWN
        if _means_none(given.get(name), kind, default):
            values[name] = None
        elif name in given:
            values[name] = _parameter(name, given[name], _guessed(kind, default), where)
        elif default is inspect.Parameter.empty:
            hint = f"Give it with -p {name}=VALUE, or give it a default."
            raise UsageError(f"'{pipeline.name}' needs the parameter '{name}'", hint, where)
        else:
            # So that `alpha: float = 1` and `-p alpha=1` are the same argument.
            values[name] = _coerced(default, kind)
    return values


def _means_none(given: object, kind: object, default: object) -> bool:
    """Without an annotation nothing rules None out, and `depth: int = None` allows it too."""
    is_open = kind is inspect.Parameter.empty or kind is UNKNOWN or default is None
    return is_open and type(given) is str and given == "None"


def _guessed(kind: object, default: object) -> object:
    if kind is not inspect.Parameter.empty and kind is not UNKNOWN:
        return kind
    if type(default) is int:
        return int | float  # `alpha=1` doesn't say that 0.5 is wrong
    return Any if default is inspect.Parameter.empty or default is None else type(default)


def _parameter(name: str, value: object, kind: Any, where: str) -> object:
    try:
        return _from_text(value, kind) if type(value) is str else _coerced(value, kind)
    except (ValueError, TypeError, ArithmeticError, UsageError, msgspec.MsgspecError) as error:
        label = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
        if choices := _choices(kind):
            hint = suggest(str(value), choices, "choices")
        else:
            hint = f"Give {_EXAMPLES[label]}." if label in _EXAMPLES else f"{error}."
        raise UsageError(
            f"the parameter {name}={value!r} doesn't convert to {label}", hint, where
        ) from None


def _choices(kind: Any) -> dict[str, object]:
    if typing.get_origin(kind) is typing.Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return {**{str(member.value): member for member in kind}, **kind.__members__}
    return {}


def _members(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def _coerced(value: object, kind: Any) -> object:
    """An object as it is, but for the conversions that any reader would assume."""
    members = [each for each in _members(kind) if each is not type(None)]
    wanted = members[0] if len(members) == 1 else None
    if wanted is float and type(value) is int:
        return float(value)
    if type(value) is list and typing.get_origin(wanted) in _COLLECTIONS:
        return [_coerced(entry, (*typing.get_args(wanted), Any)[0]) for entry in value]
    is_place = isinstance(wanted, type) and issubclass(wanted, Data | PurePath)
    if wanted and is_place and isinstance(value, str | PurePath) and value != "":
        return wanted(value)
    return value


def _from_text(text: str, kind: Any) -> object:
    members = _members(kind)
    if len(members) > 1:
        return _from_union(text, members)
    if choices := _choices(kind):
        name = text if text in choices else str(literals.literal_or_text(text))
        if name not in choices:
            raise ValueError(text)
        return choices[name]
    if (typing.get_origin(kind) or kind) in _COLLECTIONS:
        return _collection(text, kind)
    if kind in (Any, object):
        return literals.literal_or_text(text)
    if typing.get_origin(kind) is None and (scalar := _scalar(text, kind)) is not UNKNOWN:
        return scalar
    plain = literals.literal(text) if text.lstrip().startswith(("{", "[", "(")) else text
    return _from_plain(plain, kind)


def _scalar(text: str, kind: Any) -> object:
    if kind is bool:
        if text.strip().lower() not in _SWITCHES:
            raise ValueError(text)
        return _SWITCHES[text.strip().lower()]
    if kind is timedelta:
        return timedelta(seconds=to_seconds(text, "it"))
    if isinstance(kind, type) and issubclass(kind, date | time):
        return kind.fromisoformat(text.strip())
    if isinstance(kind, type) and issubclass(kind, int | float | complex | str | Data | PurePath):
        return kind(text)
    return os.fsencode(text) if kind is bytes else UNKNOWN


def _from_union(text: str, members: tuple[Any, ...]) -> object:
    if type(None) in members and text.lower() in ("none", "null"):
        return None
    # Text always converts to str, so that goes last.
    *others, last = sorted((m for m in members if m is not type(None)), key=lambda m: m is str)
    if last is str and any((typing.get_origin(m) or m) in (*_COLLECTIONS, dict) for m in others):
        literals.literal_or_text(text)  # A mistyped list must not pass for text.
    for member in others:
        try:
            return _from_text(text, member)
        except (ValueError, TypeError, UsageError, msgspec.MsgspecError):
            continue
    return _from_text(text, last)


def _collection(text: str, kind: Any) -> object:
    """A literal, or entries with commas between them."""
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if text == "None":
        raise ValueError("To allow None, add `| None` to its annotation")
    entries, are_words = literals.entries(text)
    convert: Any = _from_text if are_words else _from_plain
    kinds = list(inner) if origin is tuple and inner and ... not in inner else None
    if kinds and len(kinds) != len(entries):
        raise ValueError(f"Give {len(kinds)} values")
    kinds = kinds or [inner[0] if inner else Any] * len(entries)
    build = origin if origin in (tuple, set, frozenset) else list
    return build(map(convert, entries, kinds))


def _from_plain(plain: object, kind: Any) -> object:
    if isinstance(plain, str) and (_choices(kind) or kind is timedelta):
        return _from_text(plain, kind)
    has_fields = dataclasses.is_dataclass(kind) or (typing.get_origin(kind) or kind) is dict
    if has_fields and not isinstance(plain, dict):
        raise ValueError(f"Give a JSON object, as in {_JSON_EXAMPLE}")
    if dataclasses.is_dataclass(kind) and isinstance(plain, dict):
        known = [field.name for field in dataclasses.fields(kind)]
        for name in sorted(plain.keys() - known):
            raise ValueError(f"It has no field '{name}'. {suggest(name, known, 'fields')[:-1]}")
    return msgspec.convert(plain, kind, strict=False, dec_hook=_custom)


def _custom(kind: Any, plain: Any) -> object:
    return kind.model_validate(plain) if hasattr(kind, "model_validate") else kind(plain)
