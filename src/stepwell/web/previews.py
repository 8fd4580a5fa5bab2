"""The start of a file, as text or as a table. Pickles are never opened."""

import codecs
import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from stepwell.model.units import format_bytes
from stepwell.web.contents import Content
from stepwell.web.downloads import IMAGES, PAGES

TEXT_BYTES = 128_000
MOST_ROWS = 100
MOST_COLUMNS = 50
_LONGEST_CELL = 200
_LARGEST_SHOWN = 20 << 20  # of an image or a page, and of all that is read of a Parquet file
_PICKLES = ("pkl", "pickle", "joblib")

_Preview = dict[str, object]


def _none(why: str) -> _Preview:
    return {"kind": "none", "why": why}


def _table(rows: Sequence[Sequence[object]], is_cut: bool, total: int | None = None) -> _Preview:
    header, *body = (
        ["" if cell is None else str(cell)[:_LONGEST_CELL] for cell in row[:MOST_COLUMNS]]
        for row in rows[: MOST_ROWS + 1]
    )
    return {
        "kind": "table",
        "header": header,
        "rows": body,
        "columns": max(map(len, rows)),
        "total": total if is_cut else len(body),
    }


def _decoded(data: bytes) -> str | None:
    """None if it isn't text. A character that was cut in two is left out."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in data and not is_wide:
        return None
    try:
        return codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")().decode(data)
    except UnicodeError:
        return data.decode("cp1252", errors="replace")


def _separated(text: str, is_cut: bool) -> _Preview | None:
    delimiter = max(",;\t|", key=text.partition("\n")[0].count)
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = list(islice(filter(None, reader), MOST_ROWS + 2))
        if is_cut or len(rows) > MOST_ROWS + 1:
            is_cut, rows = True, rows[:-1]  # the last may be torn
        if rows:
            return _table(rows, is_cut)
    return None


class _Window(io.RawIOBase):
    """Stored content as a file, of which only so much may be read."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._position = 0
        self._allowance = _LARGEST_SHOWN

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._content.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = self._content.size - self._position if size < 0 else size
        self._allowance -= size
        if self._allowance < 0:
            raise OSError(f"its first rows take more than {format_bytes(_LARGEST_SHOWN)}")
        data = self._content.read(self._position, size)
        self._position += len(data)
        return data


def _parquet(content: Content) -> _Preview:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        return _none("To preview Parquet files, install pyarrow: pip install pyarrow")
    if int(pyarrow.__version__.partition(".")[0]) < 15:  # those may unpickle a column's type
        return _none("To preview Parquet files, upgrade pyarrow to 15 or newer.")
    try:
        file = pyarrow.parquet.ParquetFile(_Window(content), buffer_size=1 << 16, pre_buffer=False)
        names = file.schema_arrow.names
        batches = file.iter_batches(MOST_ROWS, columns=names[:MOST_COLUMNS], use_threads=False)
        columns: list[Any] = [c.to_pylist() for batch in islice(batches, 1) for c in batch.columns]
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        return _none(f"This Parquet file can't be previewed: {error}")
    return _table([names, *zip(*columns, strict=True)], True, file.metadata.num_rows)


def preview(content: Content) -> _Preview:
    extension = content.extension
    if extension in _PICKLES:
        return _none("This is a pickle. Opening one can run code, so it has no preview.")
    if extension in IMAGES or extension in PAGES:
        if content.size > _LARGEST_SHOWN:
            return _none(f"At {format_bytes(content.size)} it is too large to preview.")
        return {"kind": "image" if extension in IMAGES else "page"}
    if extension in ("parquet", "pq"):
        return _parquet(content)
    text, is_cut = _decoded(content.read(0, TEXT_BYTES)), content.size > TEXT_BYTES
    if text is None:
        return _none("There is no preview of this kind of file.")
    table = _separated(text, is_cut) if extension in ("csv", "tsv") else None
    return table or {"kind": "text", "text": text, "is_cut": is_cut}
