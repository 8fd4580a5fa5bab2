"""Arrow. Its data counts by its values, whatever the chunks, offsets and bytes behind nulls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, BinaryIO

from ..interface import (
    Adapter,
    DigestContext,
    LazyModule,
    Parts,
    Refusal,
    Taker,
    Traits,
    paths_given,
)
from ._numeric import ParquetFormat, hashing

pa, pc, pq = LazyModule("pyarrow"), LazyModule("pyarrow.compute"), LazyModule("pyarrow.parquet")


def split_column(column: Any, context: DigestContext) -> Parts:
    """Return the type and content of an array or a chunked array."""
    context.modules.add("pyarrow")
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    return Parts((_type(column.type), _content(column, context)))


def _content(column: Any, context: DigestContext) -> Parts:
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
        return _content(storage, context)
    if pa.types.is_map(kind):
        pairs = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        return _content(pa.chunked_array([e.view(pairs) for e in column.chunks], pairs), context)
    if pa.types.is_dictionary(kind):
        whole = column.combine_chunks()
        return Parts(
            (split_column(whole.dictionary, context), split_column(whole.indices, context))
        )
    if _is_fixed_width(kind) or pa.types.is_struct(kind) or _is_list(kind):
        nulls = _digest_fixed(column.is_null()) if column.null_count else None
        present = column.drop_null() if column.null_count else column
        return Parts((len(column), nulls, *_present(present, context)))
    if pa.types.is_union(kind):
        return context.cells(
            len(column),
            lambda start, stop: [(cell.type_code, cell.as_py()) for cell in column[start:stop]],
        )
    return context.cells(len(column), lambda start, stop: column[start:stop].to_pylist())


def _present(column: Any, context: DigestContext) -> tuple[object, ...]:
    if pa.types.is_struct(column.type):
        return tuple(_content(field, context) for field in column.flatten())
    if _is_list(column.type):
        lengths = pc.list_value_length(column)
        return _digest_fixed(lengths), _content(pc.list_flatten(column), context)
    return (_digest_fixed(column),)


def _is_list(kind: Any) -> bool:
    return type(kind).__name__.endswith(("ListType", "ListViewType"))


def _is_fixed_width(kind: Any) -> bool:
    return bool(pa.types.is_primitive(kind) or pa.types.is_decimal(kind)) and kind != pa.null()


def _digest_fixed(column: Any) -> bytes:
    hasher = hashing.blake3()
    for chunk in filter(len, column.chunks):
        if pa.types.is_boolean(chunk.type):
            chunk = chunk.cast(pa.uint8())
        elif chunk.type in (pa.float32(), pa.float64()) and pc.is_nan(chunk).true_count:
            chunk = pc.if_else(pc.is_nan(chunk), pa.scalar(float("nan"), chunk.type), chunk)
        width = chunk.type.bit_width // 8
        data = chunk.buffers()[1].slice(chunk.offset * width, len(chunk) * width)
        hasher.update(memoryview(data).cast("B"))
    return bytes(hasher.digest())


def _type(kind: Any) -> Parts:
    if isinstance(kind, pa.ExtensionType):  # It is defined in Python, with its own parameters.
        return Parts((type(kind), kind.__arrow_ext_serialize__(), _type(kind.storage_type)))
    return Parts((str(kind), *(_field(kind.field(index)) for index in range(kind.num_fields))))


def _field(field: Any) -> Parts:
    return Parts((field.name, field.nullable, _type(field.type), _metadata(field)))


def _metadata(owner: Any) -> Parts:
    return Parts((owner.metadata or {}).items())


def _table(value: Any, context: DigestContext) -> tuple[object, ...]:
    columns = Parts(split_column(column, context) for column in value.columns)
    fields = Parts(map(_field, value.schema))
    return type(value), value.num_rows, fields, _metadata(value.schema), columns


def _column(value: Any, context: DigestContext) -> tuple[object, ...]:
    return type(value), split_column(value, context)


def _rewrite(array: Any, rewrite: Callable[[Any], Any]) -> object:
    if pa.types.is_dictionary(array.type):
        words = rewrite(array.dictionary)
        return pa.DictionaryArray.from_arrays(array.indices, words, ordered=array.type.ordered)
    if "string" not in str(array.type) or (new := rewrite(old := array.to_pylist())) == old:
        return array
    return pa.array(new, array.type)


class ArrowFormat(ParquetFormat):
    """Stores a table as Parquet."""

    codec = "parquet-arrow"

    def dump(self, table: Any, sink: BinaryIO) -> None:
        dump_pieces(table.schema, [table], sink)

    def read(self, source: BinaryIO) -> Any:
        file = open_parquet(source)
        if (
            file.num_row_groups < 2
            or self.uncertain_part(file.schema_arrow.empty_table()) is not None
        ):
            return file.read(use_threads=False)
        groups = range(file.num_row_groups)
        return pa.concat_tables(file.read_row_group(each, use_threads=False) for each in groups)

    def uncertain_part(self, table: Any) -> Any:
        texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        positions = [
            position
            for position, field in enumerate(table.schema)
            if not (pa.types.is_primitive(field.type) or field.type in texts)
            or field.type == pa.date64()  # It is stored in whole days.
            or not field.nullable  # It may hold nulls all the same.
        ]
        return table.select(positions) if positions else None


def dump_pieces(schema: Any, tables: Iterable[Any], sink: BinaryIO) -> None:
    """Write some tables one after another, as one."""
    # Parquet would rename a list's item field, and finding repeats in floats seldom pays.
    repeating = [each.name for each in schema if str(each.type) not in ("double", "float")]
    options = {"use_compliant_nested_type": False, "use_dictionary": repeating}
    with pq.ParquetWriter(sink, schema, **options) as writer:
        for table in tables:
            writer.write_table(table)


def open_parquet(source: BinaryIO) -> Any:
    """Read it without threads too, which can hang a process that exits while they hold the file."""
    return pq.ParquetFile(source, pre_buffer=False)


def _preview(source: Any, rows: int, columns: int) -> tuple[list[str], list[Sequence[object]], int]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise Refusal("To preview Parquet files, install pyarrow: pip install pyarrow") from None
    if int(pyarrow.__version__.partition(".")[0]) < 15:  # Those may unpickle a column's type.
        raise Refusal("To preview Parquet files, upgrade pyarrow to 15 or newer.")
    try:
        file = pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)
        names = file.schema_arrow.names
        batches = file.iter_batches(rows, columns=names[:columns], use_threads=False)
        cells = [column.to_pylist() for batch in islice(batches, 1) for column in batch.columns]
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Refusal(f"This Parquet file can't be previewed: {error}") from error
    return names, [*zip(*cells, strict=True)], file.metadata.num_rows


def _written(writer: Any) -> Any:
    is_open = getattr(writer, "is_open", False)  # The compiled writer in it has the same name.
    return is_open and writer.file_handle and (writer.where, writer.file_handle.tell())


ADAPTER = Adapter(
    classes={
        "Table": Traits(split=_table, format=ArrowFormat(), has_shape=True),
        "RecordBatch": Traits(split=_table, has_shape=True),
        "Array": Traits(split=_column, rewrite=_rewrite),
        "ChunkedArray": Traits(split=_column),
        "NativeFile": Traits(opaque="file handle"),
        "FileSystemDataset": Traits(opaque="view of data kept elsewhere"),
        "RecordBatchReader": Traits(opaque="view of data kept elsewhere"),
        "ParquetWriter": Traits(written=_written),
    },
    has_constant_objects=True,
    table_previews=((".parquet", _preview), (".pq", _preview)),
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    variables=("ARROW_*",),
    output_takers=(
        Taker("pyarrow.parquet.core", "__init__", "ParquetWriter", paths_given(1, "where")),
    ),
    path_takers=(
        Taker("pyarrow.util", "_stringify_path"),
        Taker("pyarrow.lib", "encode_file_path"),
    ),
)
