"""pandas objects by their labels and columns, whatever blocks and caches hold them."""

from typing import Any

import numpy as np
import pandas as pd

from stepwell.fingerprint.values.numpy_values import split_elements
from stepwell.fingerprint.values.objects import own_attributes, split_object
from stepwell.fingerprint.values.parts import Attributes, Parts, Splitter, Survey

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_TEMPORAL = (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray, pd.arrays.PeriodArray)


def _frame(value: Any, survey: Survey) -> tuple[object, ...]:
    columns = Parts(_content(column, survey) for _, column in value.items())
    return *_labelled(value, survey), Parts(_index(value.columns, survey)), columns


def _series(value: Any, survey: Survey) -> tuple[object, ...]:
    return *_labelled(value, survey), value.name, _content(value, survey)


def _labelled(value: Any, survey: Survey) -> tuple[object, ...]:
    extra = Attributes({name: getattr(value, name, None) for name in value._metadata})
    if not survey.stored:  # such as `frame.source = "a"`
        extra.update(item for item in own_attributes(value).items() if _is_added(value, item[0]))
    return (
        type(value),
        Parts(_index(value.index, survey)),
        Attributes(attrs=Attributes(value.attrs)),
        value.flags.allows_duplicate_labels,
        extra,
    )


def _is_added(value: Any, name: str) -> bool:
    """Whether an attribute is the user's. pandas keeps accessors, such as `.str`, beside them."""
    base = pd.DataFrame if isinstance(value, pd.DataFrame) else pd.Series
    return not (name in value._internal_names_set or name == "_attrs" or hasattr(base, name))


def _index(value: Any, survey: Survey) -> tuple[object, ...]:
    if isinstance(value, pd.MultiIndex):
        levels = Parts(Parts(_index(level, survey)) for level in value.levels)
        codes = Parts(split_elements(codes.astype(np.int64), survey) for codes in value.codes)
        return type(value), tuple(value.names), levels, codes
    if type(value) is pd.RangeIndex:  # only a compact form of the same labels
        labels = np.arange(value.start, value.stop, value.step, dtype=np.int64)
        return pd.Index, value.name, None, split_elements(labels, survey)
    return type(value), value.name, getattr(value, "freq", None), _content(value, survey)


def _content(column: Any, survey: Survey) -> Parts:
    if isinstance(column.dtype, np.dtype):
        return split_elements(np.asarray(column), survey)
    return Parts(_array(column.array, survey))


def _array(value: Any, survey: Survey) -> tuple[object, ...]:
    dtype = value.dtype
    if isinstance(dtype, pd.StringDtype):
        cells = survey.cells(
            len(value),
            lambda start, stop: value[start:stop].to_numpy(object, na_value=None).tolist(),
        )
        return type(dtype), dtype.storage, dtype.na_value is pd.NA, cells
    if isinstance(value, pd.Categorical):
        return *_categories(dtype, survey), split_elements(value.codes, survey)
    if isinstance(value, _MASKED):
        filled = value.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return type(dtype), split_elements(value.isna(), survey), split_elements(filled, survey)
    if isinstance(value, _TEMPORAL):
        zone = getattr(value, "tz", None)
        if zone is not None and str(zone) == "UTC" and not zone.utcoffset(None):
            zone = None  # the dtype names it, and each library has an object of its own for it
        return type(value), str(dtype), zone, split_elements(value.asi8, survey)
    if isinstance(value, pd.arrays.IntervalArray):
        return (
            type(value),
            value.closed,
            _content(value.left, survey),
            _content(value.right, survey),
        )
    if isinstance(value, pd.arrays.ArrowExtensionArray):
        from stepwell.fingerprint.values.arrow_values import split_column

        return type(dtype), split_column(value.__arrow_array__(), survey)
    return split_object(value, survey)


def _categories(dtype: Any, survey: Survey) -> tuple[object, ...]:
    categories = None if dtype.categories is None else Parts(_index(dtype.categories, survey))
    return type(dtype), dtype.ordered, categories


SPLITTERS: dict[str, Splitter] = {
    "pandas.DataFrame": _frame,
    "pandas.Series": _series,
    "pandas.Index": _index,
    "pandas.ExtensionArray": _array,
    "pandas.CategoricalDtype": _categories,
}
