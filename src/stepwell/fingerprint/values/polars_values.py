"""polars data by its values, whatever the chunks, the flags and the codes of categories."""

import re
from importlib.util import find_spec
from typing import Any

import polars as pl

from stepwell.fingerprint.values.objects import own_attributes
from stepwell.fingerprint.values.parts import Attributes, Parts, Refusal, Splitter, Survey

_NUMPY_TYPES = (
    *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
    *(pl.Float32, pl.Float64, pl.Boolean),
)
# The start of a pickle, either as it is or as a MessagePack list of numbers.
_PICKLE = re.compile(rb"\x80[\x04\x05]\xcc?\x95.{1,8}\x00{4}", re.DOTALL)
_SCAN_NODE = b"\x81\xa4Scan"
_HAS_NUMPY = find_spec("numpy") is not None  # polars doesn't require it


def _frame(value: Any, survey: Survey) -> tuple[object, ...]:
    columns = Parts(_column(column, survey) for column in value.get_columns())
    return type(value), value.height, columns, _added_attributes(value, "_df")


def _series(value: Any, survey: Survey) -> tuple[object, ...]:
    return type(value), _column(value, survey), _added_attributes(value, "_s")


def _added_attributes(value: object, native: str) -> Attributes | None:
    """A subclass's attributes. polars itself keeps its namespaces, such as `.str`, there."""
    return Attributes(
        (name, item)
        for name, item in own_attributes(value).items()
        if name != native and not hasattr(type(value), name)
    )


def _column(column: Any, survey: Survey) -> Parts:
    return Parts((column.name, repr(column.dtype), _content(column, survey)))


def _content(column: Any, survey: Survey) -> Parts:
    if column.dtype.is_temporal():
        column = column.to_physical()
    if column.dtype in (pl.Struct, pl.List, pl.Array) or (
        _HAS_NUMPY and column.dtype in _NUMPY_TYPES
    ):
        nulls = _content(column.is_null(), survey) if column.null_count() else None
        return Parts((len(column), nulls, *_present(column.drop_nulls(), survey)))
    if column.dtype.is_decimal():
        column = column.cast(pl.String)
    return survey.cells(len(column), lambda start, stop: column[start:stop].to_list())


def _present(column: Any, survey: Survey) -> tuple[object, ...]:
    if column.dtype == pl.Struct:
        return tuple(_column(field, survey) for field in column.struct.unnest().get_columns())
    if column.dtype.is_nested():
        lists = column.arr.to_list() if column.dtype == pl.Array else column
        lengths = lists.list.len()
        return _content(lengths, survey), _content(lists.filter(lengths > 0).explode(), survey)
    from stepwell.fingerprint.values.numpy_values import digest_elements

    return (digest_elements(column.to_numpy()),)


def _lazy_frame(value: Any, survey: Survey) -> tuple[object, ...]:
    hint = "Call .collect() on it, or pass the file and scan it in the step that needs it."
    plan = _without_python(value.serialize(), hint)
    # Explaining a plan opens its files, so that is only for versions whose plans hide their nodes.
    if _SCAN_NODE in plan or re.search(r"\bSCAN\b", value.explain(optimized=False)):
        raise Refusal("it is a plan to read files, and says nothing of what they hold", hint)
    return type(value), plan


def _expression(value: Any, survey: Survey) -> tuple[object, ...]:
    hint = "Pass the function, and build the expression in the step that uses it."
    return type(value), _without_python(value.meta.serialize(), hint)


def _without_python(plan: bytes, hint: str) -> bytes:
    # A function is pickled into the plan, where its code can't be followed.
    if _PICKLE.search(plan):
        raise Refusal("it calls a Python function that can't be seen from outside", hint)
    return plan


SPLITTERS: dict[str, Splitter] = {
    "polars.DataFrame": _frame,
    "polars.Series": _series,
    "polars.LazyFrame": _lazy_frame,
    "polars.Expr": _expression,
}
