"""Which function takes apart the instances of which class."""

from importlib import import_module
from typing import Any

from stepwell.fingerprint.values import definitions, objects
from stepwell.fingerprint.values.names import lineage, per_class, portable_name
from stepwell.fingerprint.values.opaque import nature
from stepwell.fingerprint.values.parts import Refusal, Splitter, Survey

# Our modules for these libraries are loaded only once one of their objects is met.
_LIBRARIES = {
    "numpy": "numpy_values",
    "pandas": "pandas_values",
    "polars": "polars_values",
    "pyarrow": "arrow_values",
    "sklearn": "sklearn_values",
    "torch": "torch_values",
}
_STANDARD = definitions.SPLITTERS | objects.SPLITTERS


@per_class
def splitter(kind: type) -> Splitter:
    if nature(kind):
        return _opaque
    for name in lineage(kind):
        table = _STANDARD
        if module := _LIBRARIES.get(name.partition(".")[0]):
            table = import_module(f"{__package__}.{module}").SPLITTERS
        if name in table:
            return table[name]
    return objects.split_object


@per_class
def has_identity(kind: type) -> bool:
    """Whether two equal instances may differ from one used twice: what isn't hashed by value."""
    names = set(lineage(kind))
    if names & {"builtins.type", "builtins.function", "datetime.tzinfo"} or nature(kind):
        return False
    method: object = kind.__hash__
    return method is None or method is object.__hash__ or "torch.Tensor" in names


def _opaque(value: Any, survey: Survey) -> tuple[object, ...]:
    what = nature(type(value))
    if what not in ("logger", "lock"):
        raise Refusal(f"this {what} is not data")
    name = getattr(value, "__dict__", {}).get("name") if what == "logger" else None
    return type(value), portable_name(name) if isinstance(name, str) else None
