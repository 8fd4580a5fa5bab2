"""DuckDB. A database in memory can't leave the process, but Stepwell can tell if it changed."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from ..interface import Adapter, Traits

_IN_MEMORY = "database_name in (select database_name from duckdb_databases() where path is null)"


def _tables(connection: Any) -> str:
    """Describe the tables in memory, with a hash of their rows. A closed connection raises."""
    # A cursor is a connection of its own, so asking leaves the project's pending results alone.
    with closing(connection.cursor()) as cursor:
        names = "select database_name, schema_name, table_name, sql from duckdb_tables()"
        found = []
        for *name, definition in cursor.execute(f"{names} where {_IN_MEMORY}").fetchall():
            table = ".".join('"{}"'.format(part.replace('"', '""')) for part in name)
            rows = f"select sum(hash(stepwell_row)) from {table} as stepwell_row"
            found.append((definition, cursor.execute(rows).fetchone()))
    return ascii(found)


ADAPTER = Adapter(
    classes={
        "DuckDBPyConnection": Traits(opaque="connection", contents=_tables),
        "DuckDBPyRelation": Traits(opaque="view of data kept elsewhere"),
    },
    setter_patterns=(r"duckdb\.execute",),
    reads_urls=True,
    caches=(("HOME", ".duckdb/extensions/"),),
    database_suffixes=(".ddb", ".duckdb"),
)
