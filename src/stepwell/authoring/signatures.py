"""This module reads signatures and annotations, and matches arguments to parameters.

An annotation may be text with names that aren't imported, which must never stop a pipeline.
"""

import builtins
import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, TypeVar

from stepwell.authoring.callsite import mistake
from stepwell.model.names import suggest

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

_T = TypeVar("_T")


def named_parameters(signature: Signature) -> list[str]:
    return [name for name, each in signature.parameters.items() if each.kind not in _VARIADIC]


def takes_any_keyword(signature: Signature) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in signature.parameters.values())


def bind(
    name: str, signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Return each argument by name, defaults included. `*args` become `*0`, `*1` and so on."""
    known = named_parameters(signature)
    for keyword in kwargs:
        if keyword not in known and not takes_any_keyword(signature):
            raise mistake(
                f"'{name}' has no parameter '{keyword}'", suggest(keyword, known, "parameters")
            )
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise mistake(
            f"the call of '{name}' doesn't fit: {error}", f"Call it as {name}({', '.join(known)})."
        ) from None
    bound.apply_defaults()
    arguments: dict[str, object] = {}
    for parameter, value in bound.arguments.items():
        kind = signature.parameters[parameter].kind
        if kind is Parameter.VAR_POSITIONAL:
            arguments.update({f"*{index}": each for index, each in enumerate(value)})
        elif kind is Parameter.VAR_KEYWORD:
            arguments.update(value)
        else:
            arguments[parameter] = value
    return arguments


def caller(function: Callable[..., Any]) -> Callable[[Mapping[str, object]], Any]:
    """Return the inverse of `bind`, which calls the function with arguments by name."""
    parameters = signature_of(function).parameters.values()
    positional = [each.name for each in parameters if each.kind < Parameter.VAR_POSITIONAL]

    def call(arguments: Mapping[str, object]) -> Any:
        rest = dict(arguments)
        args = [rest.pop(name) for name in positional]
        args += [rest.pop(name) for name in arguments if name.startswith("*")]
        return function(*args, **rest)

    return call


class _UnknownType:
    """This object stands for any name that only a type checker can see."""

    def __getattr__(self, name: str) -> "_UnknownType":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __getitem__(self, key: object) -> "_UnknownType":
        return self

    def __or__(self, other: object) -> "_UnknownType":
        return self

    __ror__ = __or__

    def __call__(self) -> None:
        """Older versions of `typing` take only callables as types."""


# This stands for an annotation that can't be evaluated.
UNKNOWN = _UnknownType()


class _AnnotationScope(dict[str, object]):
    """A function's globals, in which a missing name is unknown and raises no error."""

    def __missing__(self, name: str) -> object:
        return getattr(builtins, name, UNKNOWN)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, with annotations as text if they can't be evaluated yet."""
    return _read_annotations(inspect.signature, function, "annotation_format")


def _read_annotations(reader: Callable[..., _T], definition: object, format_keyword: str) -> _T:
    """From Python 3.14 on, reading annotations runs them, and a name in them may be missing."""
    try:
        return reader(definition)
    except Exception:
        if sys.version_info < (3, 14):
            raise
        from annotationlib import Format  # type: ignore[import-not-found, unused-ignore]

        return reader(definition, **{format_keyword: Format.STRING})


def evaluated(annotation: object, function: Callable[..., Any]) -> object:
    """Return the type that an annotation of the function means, or `UNKNOWN`."""
    names = _AnnotationScope(getattr(inspect.unwrap(function), "__globals__", {}))
    # A second pass is needed for quotes under `from __future__ import annotations`.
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
    """Return the annotated fields of a named tuple, a dataclass or a library's model class."""
    if not isinstance(annotation, type):
        return {}
    if hasattr(annotation, "__dataclass_fields__"):
        import dataclasses

        return {field.name: field.type for field in dataclasses.fields(annotation)}
    from stepwell.libraries import traits_of

    fields_of = traits_of(annotation).fields
    names = getattr(annotation, "_fields", None) or (
        list(fields_of(annotation)) if fields_of else ()
    )
    types = _read_annotations(inspect.get_annotations, annotation, "format") if names else {}
    return {name: types.get(name) for name in names}


def tuple_types(annotation: object) -> list[object] | None:
    """Return the members of a tuple of fixed length, or None for anything else."""
    if typing.get_origin(annotation) is tuple:
        members = typing.get_args(annotation)
        return None if not members or Ellipsis in members else list(members)
    if isinstance(annotation, type) and issubclass(annotation, tuple):
        return list(field_types(annotation).values()) or None
    return None


def element_type(annotation: object, key: int | str) -> object:
    """Return the type of `value[key]` for a value with this annotation, if that is known."""
    members = tuple_types(annotation)
    if members is not None and isinstance(key, int):
        return members[key]
    arguments = typing.get_args(annotation)
    return arguments[-1] if arguments and typing.get_origin(annotation) in (list, dict) else None
