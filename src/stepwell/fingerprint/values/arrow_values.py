"""Arrow data by its values, whatever the chunks, the offsets and the bytes behind nulls."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from blake3 import blake3

from stepwell.fingerprint.values.parts import Parts, Splitter, Survey


def split_column(column: Any, survey: Survey) -> Parts:
    """The type and content of an array or a chunked array."""
    survey.modules.add("pyarrow")
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    return Parts((_type(column.type), _content(column, survey)))


def _content(column: Any, survey: Survey) -> Parts:
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
        return _content(storage, survey)
    if pa.types.is_map(kind):
        pairs = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        return _content(pa.chunked_array([e.view(pairs) for e in column.chunks], pairs), survey)
    if pa.types.is_dictionary(kind):
        whole = column.combine_chunks()
        return Parts((split_column(whole.dictionary, survey), split_column(whole.indices, survey)))
    if _is_fixed_width(kind) or pa.types.is_struct(kind) or _is_list(kind):
        nulls = _digest_fixed(column.is_null()) if column.null_count else None
        present = column.drop_null() if column.null_count else column
        return Parts((len(column), nulls, *_present(present, survey)))
    if pa.types.is_union(kind):
        return survey.cells(
            len(column),
            lambda start, stop: [(cell.type_code, cell.as_py()) for cell in column[start:stop]],
        )
    return survey.cells(len(column), lambda start, stop: column[start:stop].to_pylist())


def _present(column: Any, survey: Survey) -> tuple[object, ...]:
    if pa.types.is_struct(column.type):
        return tuple(_content(field, survey) for field in column.flatten())
    if _is_list(column.type):
        lengths = pc.list_value_length(column)
        return _digest_fixed(lengths), _content(pc.list_flatten(column), survey)
    return (_digest_fixed(column),)


def _is_list(kind: Any) -> bool:
    return type(kind).__name__.endswith(("ListType", "ListViewType"))


def _is_fixed_width(kind: Any) -> bool:
    return bool(pa.types.is_primitive(kind) or pa.types.is_decimal(kind)) and kind != pa.null()


def _digest_fixed(column: Any) -> bytes:
    hasher = blake3()
    for chunk in filter(len, column.chunks):
        if pa.types.is_boolean(chunk.type):
            chunk = chunk.cast(pa.uint8())
        elif chunk.type in (pa.float32(), pa.float64()) and pc.is_nan(chunk).true_count:
            chunk = pc.if_else(pc.is_nan(chunk), pa.scalar(float("nan"), chunk.type), chunk)
        width = chunk.type.bit_width // 8
        data = chunk.buffers()[1].slice(chunk.offset * width, len(chunk) * width)
        hasher.update(memoryview(data).cast("B"))
    return hasher.digest()


def _type(kind: Any) -> Parts:
    if isinstance(kind, pa.ExtensionType):  # defined in Python, with parameters of its own
        return Parts((type(kind), kind.__arrow_ext_serialize__(), _type(kind.storage_type)))
    return Parts((str(kind), *(_field(kind.field(index)) for index in range(kind.num_fields))))


def _field(field: Any) -> Parts:
    return Parts((field.name, field.nullable, _type(field.type), _metadata(field)))


def _metadata(owner: Any) -> Parts:
    return Parts((owner.metadata or {}).items())


def _table(value: Any, survey: Survey) -> tuple[object, ...]:
    columns = Parts(split_column(column, survey) for column in value.columns)
    fields = Parts(map(_field, value.schema))
    return type(value), value.num_rows, fields, _metadata(value.schema), columns


SPLITTERS: dict[str, Splitter] = {
    "pyarrow.Table": _table,
    "pyarrow.RecordBatch": _table,
    "pyarrow.Array": lambda value, survey: (type(value), split_column(value, survey)),
    "pyarrow.ChunkedArray": lambda value, survey: (type(value), split_column(value, survey)),
}
