"""A pipeline's parameters in the few types that platforms have."""

import enum
import inspect
import json
import math
import os
import typing
from collections.abc import Mapping
from datetime import date, time, timedelta
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import msgspec

from stepwell.authoring.annotations import evaluated
from stepwell.authoring.data import Data
from stepwell.authoring.pipeline import Pipeline
from stepwell.loading.params import convert_params
from stepwell.model.errors import StepwellError

_SCALARS = (bool, int, float, str)
_EXACT = 1 << 53  # platforms hold numbers as floats


class Parameter(NamedTuple):
    name: str
    kind: type  # bool, int, float, list, or str for text as `-p` takes it
    default: Any  # None if every run must give it

    @property
    def text(self) -> str | None:
        default = self.default
        return default if default is None or isinstance(default, str) else json.dumps(default)


class Parameters:
    """`given` has the text of `-p`, and `unset` the names that have no value."""

    def __init__(
        self, pipeline: Pipeline[..., Any], given: Mapping[str, str], unset: list[str], root: Path
    ) -> None:
        self._pipeline, self._root = pipeline, root
        self._given: dict[str, object] = {**given, **dict.fromkeys(unset)}
        self._unset = unset
        self._values = convert_params(pipeline, self._given)

    def describe(self, name: str) -> Parameter | None:
        """None if its default can't be written as text that gives the same value."""
        value, declared = self._values[name], self._declared(name)
        if name in self._unset:
            return Parameter(name, _kind(declared), None)
        if declared is inspect.Parameter.empty and name in self._pipeline._signature.parameters:
            declared = type(self._pipeline._signature.parameters[name].default)
        kind = _kind(declared)
        if type(value) is kind and _is_exact(value, declared):
            return Parameter(name, kind, value)
        if isinstance(value, Data | PurePath):
            return Parameter(name, str, self._place(value))
        text = self._given.get(name)
        text = text if isinstance(text, str) else self._text(name, value)
        return None if text is None else Parameter(name, str, text)

    def _declared(self, name: str) -> object:
        parameter = self._pipeline._signature.parameters.get(name)
        if parameter is None:
            return inspect.Parameter.empty
        return evaluated(parameter.annotation, self._pipeline.__wrapped__)

    def _place(self, value: Data | PurePath) -> str:
        """A task has the project elsewhere."""
        where = value._where if isinstance(value, Data) else str(value)
        return (
            os.path.relpath(where, self._root) if Path(where).is_relative_to(self._root) else where
        )

    def _text(self, name: str, value: object) -> str | None:
        try:
            text = self._written(value)
            again = convert_params(self._pipeline, self._given | {name: text})[name]
            return text if type(again) is type(value) and again == value else None
        except (StepwellError, TypeError, ValueError):
            return None

    def _written(self, value: object) -> str:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, timedelta):
            return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        if isinstance(value, str | date | time):
            return value if isinstance(value, str) else value.isoformat()
        return json.dumps(msgspec.to_builtins(value, enc_hook=self._plain), ensure_ascii=False)

    def _plain(self, value: Any) -> object:
        if isinstance(value, Data | PurePath):
            return self._place(value)
        if hasattr(value, "model_dump"):
            return value.model_dump(mode="json")
        raise TypeError(type(value).__name__)


def _kind(declared: object) -> type:
    """Other lists and dicts go as JSON text, which keeps 1 from 1.0, and the order of keys."""
    if typing.get_origin(declared) is list and typing.get_args(declared)[0] in _SCALARS:
        return list
    return next((kind for kind in _SCALARS if declared is kind), str)


def _is_exact(value: object, declared: object) -> bool:
    if isinstance(value, list):
        return all(_is_exact(each, typing.get_args(declared)[0]) for each in value)
    if type(value) is not declared:
        return False
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, int) or abs(value) <= _EXACT
