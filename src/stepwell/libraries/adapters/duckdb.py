"""DuckDB. A database in memory can't leave the process, but Stepwell can tell if it changed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from ..interface import Adapter, LazyModule, Taker, Traits

duckdb = LazyModule("duckdb")

_QUERIES = "execute executemany from_query query query_df sql sql_expr table view SQLExpression"
_OF_RELATIONS = "aggregate filter join order project query select"
_READERS = "from_csv_auto from_parquet read_csv read_json read_parquet table_function write_csv"
_IN_MEMORY = "database_name in (select database_name from duckdb_databases() where path is null)"
_DEFINITIONS = """
    select view_name, sql from duckdb_views() where not internal union all
    select function_name, macro_definition from duckdb_functions() where not internal
"""

_stored: dict[tuple[str, ...], dict[str, str]] = {}  # These go by the files that are attached.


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


def _definitions(receiver: Any) -> Mapping[str, str]:
    """Give the views and macros on disk. Those in memory were made through the hooks."""
    connection = duckdb.default_connection() if receiver is None else receiver
    with closing(connection.cursor()) as cursor:
        paths = cursor.execute("select path from duckdb_databases() where path is not null")
        files = tuple(path for (path,) in paths.fetchall())
        if files and files not in _stored:
            rows = cursor.execute(_DEFINITIONS).fetchall()
            _stored[files] = {name: sql for name, sql in rows if sql}
    return _stored.get(files, {})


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
    definitions=_definitions,
    path_takers=(
        Taker("duckdb", f"connect {_READERS}"),
        Taker("duckdb", _READERS, "DuckDBPyConnection"),
        Taker("duckdb", "to_csv to_parquet write_csv write_parquet", "DuckDBPyRelation"),
    ),
    query_takers=(
        Taker("duckdb", _QUERIES),
        Taker("duckdb", _QUERIES, "DuckDBPyConnection"),
        Taker("duckdb", _OF_RELATIONS, "DuckDBPyRelation"),
    ),
)
