"""A preview shows the start of a file, as text or as a table. Pickles are never opened."""

import codecs
import csv
import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from stepwell.libraries import all_facts
from stepwell.libraries.interface import Refusal
from stepwell.model.units import format_bytes
from stepwell.web.files import MEDIA_TYPES, Content

TEXT_BYTES = 128_000
MOST_ROWS = 100
MOST_COLUMNS = 50
_LONGEST_CELL = 200
_LARGEST_SHOWN = 20 << 20  # It limits an image, a page, and all that is read of a table file.
_PICKLES = (".pkl", ".pickle")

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
    """Decode the bytes, or return None if they aren't text. A character cut in two is left out."""
    encoding = json.detect_encoding(data)
    if b"\0" in data and encoding not in ("utf-16", "utf-32"):  # Those two start with a mark.
        return None
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError:
        return data.decode("cp1252", errors="replace")


def _separated(text: str, is_cut: bool) -> _Preview | None:
    delimiter = max(",;\t|", key=text.partition("\n")[0].count)
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = list(islice(filter(None, reader), MOST_ROWS + 2))
        if is_cut or len(rows) > MOST_ROWS + 1:
            is_cut, rows = True, rows[:-1]  # The last row may be torn.
        if rows:
            return _table(rows, is_cut)
    return None


class _LimitedFile(io.RawIOBase):
    """Stored content as a file object. It refuses to read more than a preview is worth."""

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


def _table_file(content: Content, read: Callable[..., Any]) -> _Preview:
    """Preview a file in a library's table format, with the reader from that library's adapter."""
    try:
        names, rows, total = read(_LimitedFile(content), MOST_ROWS, MOST_COLUMNS)
    except Refusal as refusal:
        return _none(refusal.cause)
    return _table([names, *rows], True, total)


def preview(content: Content) -> _Preview:
    """Describe how the page should show the file, with the data for a text or a table."""
    extension = content.extension
    if f".{extension}" in (*_PICKLES, *all_facts("pickle_suffixes")):
        return _none("This is a pickle. Opening one can run code, so it has no preview.")
    if media_type := MEDIA_TYPES.get(extension):
        if content.size > _LARGEST_SHOWN:
            return _none(f"At {format_bytes(content.size)} it is too large to preview.")
        return {"kind": "image" if media_type.startswith("image/") else "page"}
    if read := dict(all_facts("table_previews")).get(f".{extension}"):
        return _table_file(content, read)
    text, is_cut = _decoded(content.read(0, TEXT_BYTES)), content.size > TEXT_BYTES
    if text is None:
        return _none("There is no preview of this kind of file.")
    table = _separated(text, is_cut) if extension in ("csv", "tsv") else None
    return table or {"kind": "text", "text": text, "is_cut": is_cut}
