"""Asking for the date through native code, which no hook sees, so the source has to tell."""

import re
from collections.abc import Collection, Iterator
from types import BuiltinMethodType

from stepwell.model.reads import Uncheckable

_RUNS_SQL = frozenset({"execute", "query", "read_sql", "read_sql_query", "sql"})
_SQL_DATE = (
    r"""(?i)(?<!default )\b(current_(date|time|timestamp)\b|(now|today)\(\)|date\w*\('now')"""
)


def dates_in_code(words: Collection[str], strings: Collection[str]) -> Iterator[Uncheckable]:
    if "datetime64" in words and ("now" in strings or "today" in strings):
        yield Uncheckable("clock", "numpy.datetime64")
    if not _RUNS_SQL.isdisjoint(words):
        found = (re.search(_SQL_DATE, text) for text in strings)
        yield from (Uncheckable("clock", f"{each[0]} in SQL") for each in found if each)


def dates_in_fields(cls: type) -> Iterator[Uncheckable]:
    """A pydantic model that was defined before the hooks keeps the plain `datetime.now`."""
    for field in vars(cls).get("__pydantic_fields__", {}).values():
        factory = field.default_factory
        if isinstance(factory, BuiltinMethodType) and factory.__name__ in (
            "now",
            "utcnow",
            "today",
        ):
            yield Uncheckable("clock", factory.__qualname__)
