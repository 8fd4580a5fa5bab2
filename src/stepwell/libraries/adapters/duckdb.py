"""DuckDB. A database in memory can't leave the process, but Stepwell can tell if it changed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from ..interface import Adapter, LazyModule, Taker, Traits

duckdb = LazyModule("duckdb")

_QUERIES = """
    execute executemany from_csv_auto from_parquet from_query query query_df read_csv read_json
    read_parquet sql sql_expr table table_function view write_csv SQLExpression
"""
_OF_RELATIONS = (
    "aggregate filter join order project query select to_csv to_parquet write_csv write_parquet"
)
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


def _views(receiver: Any) -> Mapping[str, str]:
    """Give the views of the databases on disk. Those in memory were made through the hooks."""
    connection = duckdb.default_connection() if receiver is None else receiver
    with closing(connection.cursor()) as cursor:
        query = f"select view_name, sql from duckdb_views() where not (internal or {_IN_MEMORY})"
        return dict(cursor.execute(query).fetchall())


ADAPTER = Adapter(
    classes={
        "DuckDBPyConnection": Traits(opaque="connection", contents=_tables),
        "DuckDBPyRelation": Traits(opaque="view of data kept elsewhere"),
    },
    setter_patterns=(r"duckdb\.execute",),
    caches=(("HOME", ".duckdb/extensions/"),),
    database_suffixes=(".ddb", ".duckdb"),
    only_stamps=True,
    shows_its_files=True,
    variables=("TZ",),
    views=_views,
    path_takers=(Taker("duckdb", "connect"),),
    query_takers=(
        Taker("duckdb", _QUERIES),
        Taker("duckdb", _QUERIES, "DuckDBPyConnection"),
        Taker("duckdb", _OF_RELATIONS, "DuckDBPyRelation"),
    ),
)
