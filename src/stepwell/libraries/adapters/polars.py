"""polars. Its data counts by its values, whatever the chunks, flags and codes of categories."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, BinaryIO

from ..interface import (
    Adapter,
    Attributes,
    Buffer,
    DigestContext,
    Digester,
    LazyModule,
    Parts,
    Refusal,
    Taker,
    Traits,
    paths_given,
)
from ._numeric import PIECE_BYTES, ParquetFormat, sampled_rows

pl = LazyModule("polars")

# This matches the start of a pickle, either as it is or as a MessagePack list of numbers.
_PICKLE = rb"(?s)\x80[\x04\x05]\xcc?\x95.{1,8}\x00{4}"
_WRITERS = "write_csv write_ipc write_json write_ndjson write_parquet"
_SINKS = "sink_csv sink_ipc sink_ndjson sink_parquet"
_SCAN_NODE = b"\x81\xa4Scan"


@cache
def _numpy_types() -> tuple[Any, ...]:
    """Return the types that NumPy can hash in bulk, if it is there. polars doesn't require it."""
    from importlib.util import find_spec

    integers = pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64
    return (*integers, pl.Float32, pl.Float64, pl.Boolean) if find_spec("numpy") else ()


def _frame(value: Any, context: DigestContext) -> tuple[object, ...]:
    columns = Parts(_column(column, context) for column in value.get_columns())
    return type(value), value.height, columns, _added_attributes(value, "_df", context)


def _series(value: Any, context: DigestContext) -> tuple[object, ...]:
    return type(value), _column(value, context), _added_attributes(value, "_s", context)


def _added_attributes(value: object, native: str, context: DigestContext) -> Attributes | None:
    """Return a subclass's attributes, without the namespaces such as `.str` that polars adds."""
    return Attributes(
        (name, item)
        for name, item in context.attributes(value).items()
        if name != native and not hasattr(type(value), name)
    )


def _column(column: Any, context: DigestContext) -> Parts:
    return Parts((column.name, repr(column.dtype), _content(column, context)))


def _content(column: Any, context: DigestContext) -> Parts:
    if column.dtype.is_temporal():
        column = column.to_physical()
    if column.dtype in (pl.Struct, pl.List, pl.Array) or column.dtype in _numpy_types():
        nulls = _content(column.is_null(), context) if column.null_count() else None
        return Parts((len(column), nulls, *_present(column.drop_nulls(), context)))
    if column.dtype.is_decimal():
        column = column.cast(pl.String)
    return context.cells(len(column), lambda start, stop: column[start:stop].to_list())


def _present(column: Any, context: DigestContext) -> tuple[object, ...]:
    if column.dtype == pl.Struct:
        return tuple(_column(field, context) for field in column.struct.unnest().get_columns())
    if column.dtype.is_nested():
        lists = column.arr.to_list() if column.dtype == pl.Array else column
        lengths = lists.list.len()
        return _content(lengths, context), _content(lists.filter(lengths > 0).explode(), context)
    from .numpy import digest_elements

    return (digest_elements(column.to_numpy()),)


def _lazy_frame(value: Any, context: DigestContext) -> tuple[object, ...]:
    hint = "Call .collect() on it, or pass the file and scan it in the step that needs it."
    plan = _without_python(value.serialize(), hint)
    try:
        sources = [*_sources(value, plan)]
    except (LookupError, TypeError, ValueError):  # This version lays out its plans in another way.
        sources = []
    # Explaining a plan opens its files, so that is only for versions whose plans hide their nodes.
    scans = not sources and (
        _SCAN_NODE in plan or re.search(r"\bSCAN\b", value.explain(optimized=False))
    )
    if scans or any("://" in each for each in sources):
        raise Refusal("it is a plan to read files, and says nothing of what they hold", hint)
    # A frame keeps the listing and the schema that it saw, so no step may look at the files again.
    return type(value), plan, tuple(stamp for each in sources for stamp in _stamps(each))


def _sources(_frame: object, plan: bytes) -> Iterator[str]:
    """Yield the files, folders and globs that a plan scans."""
    if _SCAN_NODE in plan:
        from msgspec import Raw, msgpack

        # A header precedes the plan, whose tables may be large.
        parts = msgpack.decode(plan[plan.index(b"\xa4root") - 1 :], type=dict[str, Raw])
        nodes = [msgpack.decode(parts["dsl_plans"])]
        for node in nodes:  # The inputs of a union lie inside it.
            if type(node) is dict and node.keys() == {"Scan"}:
                yield from (each["inner"] for each in node["Scan"]["sources"].get("Paths", ()))
            elif type(node) in (dict, list):
                nodes += node.values() if type(node) is dict else node


def _stamps(source: str) -> Iterator[tuple[str, int, int]]:
    import glob

    for pattern in (glob.escape(source), source, os.path.join(source, "**")):
        for path in sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
            status = os.stat(path)
            yield path, status.st_size, status.st_ctime_ns


def _expression(value: Any, context: DigestContext) -> tuple[object, ...]:
    hint = "Pass the function, and build the expression in the step that uses it."
    return type(value), _without_python(value.meta.serialize(), hint)


def _without_python(plan: bytes, hint: str) -> bytes:
    # A function is pickled into the plan, where its code can't be followed.
    if re.search(_PICKLE, plan):
        raise Refusal("it calls a Python function that can't be seen from outside", hint)
    return plan


def _rewrite_column(column: Any, rewrite: Callable[[Any], Any]) -> object:
    dtype = column.dtype
    if not re.search("String|Categorical|Enum|Object", str(dtype)):
        return column
    if isinstance(dtype, pl.Enum):
        dtype = pl.Enum(rewrite(dtype.categories.to_list()))
    new = rewrite(old := column.to_list())
    return column if new == old else pl.Series(column.name, new, dtype)


def _rewrite_frame(table: Any, rewrite: Callable[[Any], Any]) -> object:
    return table.with_columns([_rewrite_column(each, rewrite) for each in table.get_columns()])


class _PolarsBuffer(Buffer):
    """Looks at a frame or a series. The little that polars does in place shows in a sample."""

    def state(self, value: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
        return sampled_rows(value, True, digest)


class _PolarsFormat(ParquetFormat):
    """Stores a frame as Parquet."""

    codec = "parquet-polars"

    def dump(self, table: Any, sink: BinaryIO) -> None:
        table.write_parquet(sink)

    def read(self, source: BinaryIO) -> Any:
        # Given a file, it maps it, which is worth its descriptor only if it saves a large copy.
        is_large = source.seek(0, os.SEEK_END) - source.seek(0) > PIECE_BYTES
        return pl.read_parquet(source if is_large else source.read())

    def uncertain_part(self, table: Any) -> Any:
        plain = pl.String, pl.Boolean, pl.Binary
        names = [
            name
            for name, dtype in table.schema.items()
            if not (dtype.is_numeric() or dtype.is_temporal() or dtype in plain)
        ]
        return table[names] if names else None


ADAPTER = Adapter(
    classes={
        "DataFrame": Traits(
            split=_frame,
            buffer=_PolarsBuffer(),
            format=_PolarsFormat(),
            rewrite=_rewrite_frame,
            has_shape=True,
        ),
        "Series": Traits(
            split=_series, buffer=_PolarsBuffer(), rewrite=_rewrite_column, has_shape=True
        ),
        "LazyFrame": Traits(split=_lazy_frame),
        "Expr": Traits(split=_expression),
    },
    has_constant_objects=True,
    has_caching_objects=True,
    scratch_patterns=(r"/(var/)?tmp/polars-\w+(/(spill|file-cache)(/.*)?)?",),
    harmless_native_threads=("polars-ooc-clea",),
    pool_variables=("POLARS_MAX_THREADS",),
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    setter_patterns=(r"polars\.(Config|StringCache|Categories|set_random_seed)",),
    path_takers=(
        Taker("polars._utils.various", "normalize_filepath"),
        Taker("polars.lazyframe.frame", "__setstate__", "LazyFrame", _sources),
    ),
    output_takers=(
        Taker("polars.dataframe.frame", _WRITERS, "DataFrame", paths_given(1, "file")),
        Taker("polars.lazyframe.frame", _SINKS, "LazyFrame", paths_given(1, "path")),
    ),
    query_takers=(Taker("polars.sql.context", "execute", "SQLContext"),),
)
