"""This module finds the date and the files that a text of SQL asks for."""

from __future__ import annotations

import re
from collections.abc import Iterator

_COMMENT = r"--[^\n]*|/\*.*?\*/"
_TEXT = r"""'(?:[^']|'')*'|"[^"]*\""""
# A column's default is a stamp.
_DATE = (
    r"(?<!default )(?<!default \()(?<![\w.])(current_(date|time|timestamp)\b|localtime(stamp)?\b"
    r"|(now|today|get_current_time\w*|current_local\w+|transaction_timestamp|unixepoch|julianday"
    r"|date|time|datetime)\(\s*\)|age\([^,()]*\)|'now'|strftime\('[^']*'\s*\))"
)
_BEFORE_PATH = r"from|join|to|into|attach|database|exists|describe|summarize|(?:un)?pivot|table"
_READER = r"read_\w+|\w+_scan|glob|parquet_\w+|st_read|sniff_csv"
_TABLE_FILE = r"""['"][^'"\n]*\.(?:[ct]sv|parquet|(?:nd)?jsonl?|xlsx|arrow)(?:\.gz|\.zst)?['"]"""
# The groups have a path in quotes, one in a list of tables, a bare one, and a reader's argument.
_PLACES = (
    rf"\b(?:{_BEFORE_PATH})\s*({_TEXT})|,\s*({_TABLE_FILE})|\b(?:from|join)\s+([\w./-]+\.\w+)"
    rf"|\b(?:{_READER})\s*\(\s*(\[(?:{_TEXT}|[^\]])*\]|(?:{_TEXT}|[^,)])*)|{_COMMENT}|{_TEXT}"
)
# These stand for a path that a parameter gives, and for one that the query works out.
GIVEN, COMPUTED = "?", "\0"


def date_in(query: str) -> str:
    """Return the words with which a query asks for the date, or nothing if it doesn't."""

    def without_prose(found: re.Match[str]) -> str:
        return found[0] if found[0].lower() == "'now'" else "''" * (found[0][0] == "'") or " "

    if not re.search("now|today|time|date|age|unixepoch|julianday|current_", query.lower()):
        return ""
    bare = re.sub(f"{_COMMENT}|{_TEXT}", without_prose, query, flags=re.DOTALL)
    found = re.search(_DATE, bare, re.IGNORECASE)
    return found[0] if found else ""


def paths_in(query: str) -> Iterator[str]:
    """Yield the texts that stand where a query takes a path. Other texts may be secrets."""
    for quoted, listed, bare, argument in re.findall(_PLACES, query, re.IGNORECASE | re.DOTALL):
        yield from filter(None, [quoted[1:-1], listed[1:-1], bare])
        rest = re.sub(rf"{_TEXT}|[\s,\[\]]", "", argument)
        if re.fullmatch(r"(\?\d*|\$\w+)+", rest):
            yield GIVEN
        elif rest:
            yield COMPUTED
        yield from (each[1:-1] for each in re.findall(_TEXT, argument))
