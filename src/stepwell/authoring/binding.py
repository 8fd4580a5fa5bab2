"""Matching a call's arguments to a function's parameters, and back."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from stepwell.authoring.annotations import signature_of
from stepwell.authoring.callsite import mistake
from stepwell.model.names import suggest

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def named_parameters(signature: Signature) -> list[str]:
    return [name for name, each in signature.parameters.items() if each.kind not in _VARIADIC]


def takes_any_keyword(signature: Signature) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in signature.parameters.values())


def bind(
    name: str, signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Each argument by name, defaults included. `*args` become `*0`, `*1` and so on."""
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
    """The inverse of `bind`: something that calls the function with named arguments."""
    parameters = signature_of(function).parameters.values()
    positional = [each.name for each in parameters if each.kind < Parameter.VAR_POSITIONAL]

    def call(arguments: Mapping[str, object]) -> Any:
        rest = dict(arguments)
        args = [rest.pop(name) for name in positional]
        args += [rest.pop(name) for name in arguments if name.startswith("*")]
        return function(*args, **rest)

    return call
