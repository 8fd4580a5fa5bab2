"""Reading annotations, also those written as text with names that aren't imported."""

import builtins
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


class _Unknown:
    """Stands for any name that only a type checker can see."""

    def __getattr__(self, name: str) -> "_Unknown":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __getitem__(self, key: object) -> "_Unknown":
        return self

    def __or__(self, other: object) -> "_Unknown":
        return self

    __ror__ = __or__

    def __call__(self) -> None:
        """Older versions of `typing` take only callables as types."""


UNKNOWN = _Unknown()


class _Names(dict[str, object]):
    def __missing__(self, name: str) -> object:
        return getattr(builtins, name, UNKNOWN)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, with annotations as text if they can't be evaluated yet."""
    return _read(inspect.signature, function, "annotation_format")


def _read(reader: Callable[..., _T], definition: object, format_keyword: str) -> _T:
    """From Python 3.14 on, reading annotations runs them, and a name in them may be missing."""
    try:
        return reader(definition)
    except Exception:
        if sys.version_info < (3, 14):
            raise
        from annotationlib import Format  # type: ignore[import-not-found, unused-ignore]

        return reader(definition, **{format_keyword: Format.STRING})


def evaluated(annotation: object, function: Callable[..., Any]) -> object:
    names = _Names(getattr(inspect.unwrap(function), "__globals__", {}))
    # Twice, for quotes under `from __future__ import annotations`.
    for _ in range(2):
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, {}, names)
            except Exception:
                return UNKNOWN
    if typing.get_origin(annotation) is typing.Annotated:
        return typing.get_args(annotation)[0]
    return getattr(annotation, "__value__", annotation)


def field_types(annotation: object) -> dict[str, object]:
    """The fields of a named tuple, dataclass or pydantic model."""
    if not isinstance(annotation, type):
        return {}
    if hasattr(annotation, "__dataclass_fields__"):
        import dataclasses

        return {field.name: field.type for field in dataclasses.fields(annotation)}
    names = getattr(annotation, "_fields", None) or getattr(annotation, "model_fields", ())
    types = _read(inspect.get_annotations, annotation, "format") if names else {}
    return {name: types.get(name) for name in names}


def tuple_types(annotation: object) -> list[object] | None:
    """The members of a tuple of fixed length, or None for anything else."""
    if typing.get_origin(annotation) is tuple:
        members = typing.get_args(annotation)
        return None if not members or Ellipsis in members else list(members)
    if isinstance(annotation, type) and issubclass(annotation, tuple):
        return list(field_types(annotation).values()) or None
    return None


def element_type(annotation: object, key: int | str) -> object:
    members = tuple_types(annotation)
    if members is not None and isinstance(key, int):
        return members[key]
    arguments = typing.get_args(annotation)
    return arguments[-1] if arguments and typing.get_origin(annotation) in (list, dict) else None
