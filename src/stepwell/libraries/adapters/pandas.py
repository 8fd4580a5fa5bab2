"""pandas. A table counts by its labels and columns, whatever blocks and caches hold them."""

from __future__ import annotations

import warnings
from functools import reduce
from operator import getitem
from typing import Any, BinaryIO

from ..interface import (
    Adapter,
    Attributes,
    Buffer,
    DigestContext,
    Digester,
    LazyModule,
    OptionAccess,
    OptionValues,
    Parts,
    Taker,
    Traits,
)
from ._numeric import PIECE_BYTES, ParquetFormat, sampled_rows
from .numpy import ArrayBuffer, np, split_elements
from .pyarrow import dump_pieces, open_parquet, pa, split_column

pd = LazyModule("pandas")

_SAMPLED_COLUMNS = 100
_latest_options: list[OptionValues] = [{}, {}]  # They are kept as a tree and by name.


def _frame(value: Any, context: DigestContext) -> tuple[object, ...]:
    columns = Parts(_content(column, context) for _, column in value.items())
    return *_labelled(value, context), Parts(_index(value.columns, context)), columns


def _series(value: Any, context: DigestContext) -> tuple[object, ...]:
    return *_labelled(value, context), value.name, _content(value, context)


def _labelled(value: Any, context: DigestContext) -> tuple[object, ...]:
    extra = Attributes({name: getattr(value, name, None) for name in value._metadata})
    extra.update(_added(value))
    return (
        type(value),
        Parts(_index(value.index, context)),
        Attributes(attrs=Attributes(value.attrs)),
        value.flags.allows_duplicate_labels,
        extra,
    )


def _added(value: Any) -> dict[str, object]:
    """Return the user's attributes, such as `frame.source`, and not pandas' own, such as `.str`."""
    base = pd.DataFrame if isinstance(value, pd.DataFrame) else pd.Series
    own = {*value._internal_names_set, *value._metadata, "_attrs"}
    return {n: each for n, each in vars(value).items() if n not in own and not hasattr(base, n)}


def _reduce(value: Any, _: object) -> Any:
    """Keep the user's attributes, which pickle leaves out."""
    if not (added := _added(value)):
        return NotImplemented
    make, arguments, state, *_rest = value.__reduce_ex__(5)
    return make, arguments, state | added


def _index(value: Any, context: DigestContext) -> tuple[object, ...]:
    if isinstance(value, pd.MultiIndex):
        levels = Parts(Parts(_index(level, context)) for level in value.levels)
        codes = Parts(split_elements(codes.astype(np.int64), context) for codes in value.codes)
        return type(value), tuple(value.names), levels, codes
    if type(value) is pd.RangeIndex:  # It is only a compact form of the same labels.
        labels = np.arange(value.start, value.stop, value.step, dtype=np.int64)
        return pd.Index, value.name, None, split_elements(labels, context)
    return type(value), value.name, getattr(value, "freq", None), _content(value, context)


def _content(column: Any, context: DigestContext) -> Parts:
    if isinstance(column.dtype, np.dtype):
        return split_elements(np.asarray(column), context)
    return Parts(_array(column.array, context))


def _array(value: Any, context: DigestContext) -> tuple[object, ...]:
    dtype, arrays = value.dtype, pd.arrays
    if isinstance(dtype, pd.StringDtype):
        cells = context.cells(
            len(value),
            lambda start, stop: value[start:stop].to_numpy(object, na_value=None).tolist(),
        )
        return type(dtype), dtype.storage, dtype.na_value is pd.NA, cells
    if isinstance(value, pd.Categorical):
        return *_categories(dtype, context), split_elements(value.codes, context)
    if isinstance(value, arrays.IntegerArray | arrays.FloatingArray | arrays.BooleanArray):
        filled = value.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return type(dtype), split_elements(value.isna(), context), split_elements(filled, context)
    if isinstance(value, arrays.DatetimeArray | arrays.TimedeltaArray | arrays.PeriodArray):
        zone = getattr(value, "tz", None)
        if zone is not None and str(zone) == "UTC" and not zone.utcoffset(None):
            zone = None  # The dtype names it, and each library has an object of its own for it.
        return type(value), str(dtype), zone, split_elements(value.asi8, context)
    if isinstance(value, arrays.IntervalArray):
        return (
            type(value),
            value.closed,
            _content(value.left, context),
            _content(value.right, context),
        )
    if isinstance(value, arrays.ArrowExtensionArray):
        return type(dtype), split_column(value.__arrow_array__(), context)
    return context.split_object(value)


def _categories(dtype: Any, context: DigestContext) -> tuple[object, ...]:
    categories = None if dtype.categories is None else Parts(_index(dtype.categories, context))
    return type(dtype), dtype.ordered, categories


class _PandasBuffer(Buffer):
    """Looks at the labels and the columns of a frame or a series."""

    def state(self, value: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
        step = value.shape[-1] // _SAMPLED_COLUMNS + 1 if sampled else 1
        chosen = value.iloc[:, ::step] if value.ndim > 1 and step > 1 else value
        columns = (column for _, column in chosen.items()) if value.ndim > 1 else [value]
        names = value.columns if value.ndim > 1 else [value.name]
        index = sampled_rows(value.index, True, digest), value.index.names
        states = (each for column in columns for each in self._column(column, sampled, digest))
        return repr((index, list(names), value.attrs)), *states

    def _column(self, column: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
        if isinstance(column.dtype, np.dtype):
            return ArrayBuffer().state(column.to_numpy(), sampled, digest)
        if not isinstance(column.array, pd.arrays.ArrowExtensionArray):
            return sampled_rows(column.array, sampled, digest)
        # Arrow's memory never changes, so any edit shows as other memory.
        chunks = column.array.__arrow_array__().chunks
        return (str([(c.offset, len(c), [b and b.address for b in c.buffers()]) for c in chunks]),)


class _PandasFormat(ParquetFormat):
    """Stores a frame as Parquet, by way of Arrow."""

    codec = "parquet-pandas"

    def dump(self, table: Any, sink: BinaryIO) -> None:
        if not all(type(name) is str for name in table.columns):
            raise TypeError("other readers would see these column names as text")
        if _added(table):
            raise TypeError("it would lose the user's attributes")
        rows = max(1, len(table) * PIECE_BYTES // (int(table.memory_usage().sum()) or 1))
        # Each piece repeats all of a column's categories.
        kinds = (each for each in (*table.dtypes, table.index.dtype) if each == "category")
        rows = max([rows, *(4 * len(each.categories) for each in kinds)])
        if rows >= len(table):
            whole = pa.Table.from_pandas(table, nthreads=1)
            dump_pieces(whole.schema, [whole], sink)
            return
        schema = pa.Schema.from_pandas(table)
        pieces = (table.iloc[start : start + rows] for start in range(0, len(table), rows))
        dump_pieces(
            schema, (pa.Table.from_pandas(e, nthreads=1).cast(schema) for e in pieces), sink
        )

    def read(self, source: BinaryIO) -> Any:
        file = open_parquet(source)
        if file.num_row_groups < 2:
            return _as_frame(file.read(use_threads=False))
        first = _as_frame(pa.Table.from_batches([next(file.iter_batches(1, use_threads=False))]))
        stored = {each["field_name"]: each for each in file.schema_arrow.pandas_metadata["columns"]}
        plain = [
            n for n in first if _is_plain(first[n].dtype) and stored[n]["numpy_type"] != "object"
        ]
        others = [name for name in first.columns if name not in plain]
        rest = _as_frame(file.read(others, use_threads=False, use_pandas_metadata=True))
        # The frame is made at its full size, and its numbers are filled in piece by piece.
        frame = first[plain].reset_index(drop=True).iloc[np.zeros(len(rest), np.intp)]
        frame.index, start = rest.index, 0
        targets = [np.asarray(frame[name]) for name in plain]
        for group in range(file.num_row_groups if plain else 0):
            piece = file.read_row_group(group, plain, use_threads=False)
            for target, column in zip(targets, piece.columns, strict=True):
                target.flags.writeable = True
                target[start : start + len(piece)] = column.to_numpy()
            start += len(piece)
        with warnings.catch_warnings(action="ignore"):  # It warns of a frame of many blocks.
            for name in others:
                frame.insert(first.columns.get_loc(name), name, rest.pop(name))
        frame.columns, frame.attrs = first.columns, first.attrs
        return frame

    def uncertain_part(self, table: Any) -> Any:
        is_uncertain = [not _is_certain(dtype) for dtype in table.dtypes]
        if _is_certain(table.index.dtype) and not any(is_uncertain):
            return None
        return table.loc[:, [True, *is_uncertain[1:]]]


def _as_frame(table: Any) -> Any:
    # Without the copy, some columns would be read-only views of Arrow's memory.
    return table.to_pandas(use_threads=False).copy()


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufmM"


def _is_certain(dtype: Any) -> bool:
    """Tell whether Parquet gives back any column of this type."""
    if isinstance(dtype, np.dtype):
        return _is_plain(dtype)
    return isinstance(dtype, pd.StringDtype | pd.DatetimeTZDtype) or dtype.kind in "biu"


def _read_options(pandas: Any) -> OptionValues:
    config = pandas._config.config
    tree = config._global_config
    # It is asked at each call of a body, and comparing is far quicker than flattening.
    if tree != _latest_options[0]:
        names = config._registered_options
        _latest_options[:] = (
            _branches(tree),
            {n: reduce(getitem, n.split("."), tree) for n in names},
        )
    return dict(_latest_options[1])


def _tables(*_: object, **__: object) -> list[str]:
    return ["<tables>"]


def _style_of(pat: object, *_: object, **__: object) -> list[str]:
    """Name the style of an option that is looked up. Any piece of its name may stand for it."""
    is_other = str(pat).startswith(("mode.", "future.", "compute.", "io.", "display.date_"))
    return [] if is_other else ["<tables>"]


def _branches(tree: OptionValues) -> OptionValues:
    return {name: _branches(each) if type(each) is dict else each for name, each in tree.items()}


def _default_options(pandas: Any) -> OptionValues:
    return {name: each.defval for name, each in pandas._config.config._registered_options.items()}


def _write_options(pandas: Any, options: OptionValues) -> None:
    for name, value in options.items():
        pandas.set_option(name, value)


ADAPTER = Adapter(
    classes={
        "NDFrame": Traits(has_shape=True, reduce=_reduce),
        "DataFrame": Traits(split=_frame, buffer=_PandasBuffer(), format=_PandasFormat()),
        "Series": Traits(split=_series, buffer=_PandasBuffer()),
        "Index": Traits(split=_index, has_shape=True),
        "ExtensionArray": Traits(split=_array, incidental=("_cache", "_readonly")),
        "ExtensionDtype": Traits(incidental=("_cache",)),
        "CategoricalDtype": Traits(split=_categories),
    },
    has_constant_objects=True,
    has_caching_objects=True,
    has_bulk_objects=True,
    options=OptionAccess(_read_options, _default_options, _write_options),
    styles=(("<tables>", r"pandas\.(options\.|set_option\[')display\.(?!date_)"),),
    style_takers=(
        Taker("pandas._config.config", "_get_single_key", picks=_style_of),
        # Since pandas 3.1, these take the options straight from their table.
        Taker("pandas.io.formats.console", "get_console_size", picks=_tables),
        Taker("pandas.io.formats.format", "format_array", picks=_tables),
        Taker("pandas.io.formats.info", "_initialize_memory_usage", picks=_tables),
        Taker("pandas.io.formats.printing", "get_adjustment pprint_thing", picks=_tables),
    ),
    relays=("pandas.core.algorithms", "pandas.core.apply"),  # They call what they are given.
    # `pandas.Timestamp` is compiled, and so has no frames.
    clock_relays=(
        "pandas.core.arrays.datetimes",
        "pandas.core.indexes.datetimes",
        "pandas.core.tools.datetimes",
    ),
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
)
