"""Arguments in which a reference would go unnoticed, and leave the step without its input."""

import re
from collections.abc import Mapping, MappingView
from types import GeneratorType
from typing import Any

from stepwell.authoring.callsite import mistake
from stepwell.authoring.references import Reference

_REFERENCE_AS_TEXT = re.compile(r"<result of (.+?)>")


def exposed(arguments: Mapping[str, object]) -> dict[str, object]:
    """The arguments of a traced call, with each reference where the trace can find it."""
    return {name: _exposed(argument) for name, argument in arguments.items()}


def _exposed(argument: Any) -> object:
    if isinstance(argument, str) and (found := _REFERENCE_AS_TEXT.search(argument)):
        raise mistake(
            f"text needs the result of '{found[1]}', which doesn't exist until the run",
            "Pass the result itself, and make the text inside the step.",
        )
    if isinstance(argument, MappingView):
        return list(argument)  # type: ignore[call-overload]
    if _is_lazy(argument):
        # As in `merge(train(a) for a in alphas)`, whose calls must be made during the trace.
        items = list(argument)
        return items if _holds_reference(items) else (item for item in items)
    return argument


def _is_lazy(argument: object) -> bool:
    if isinstance(argument, GeneratorType):
        return argument.gi_code.co_name == "<genexpr>"
    return isinstance(argument, map | zip | enumerate | filter)


def _holds_reference(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_reference, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Reference)
