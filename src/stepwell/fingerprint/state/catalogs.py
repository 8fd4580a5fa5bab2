"""Tells whether a DuckDB database in memory has changed, as its rows can't leave the process."""

from contextlib import closing
from typing import Any

from stepwell.fingerprint.files import digest_bytes

_IN_MEMORY = "database_name in (select database_name from duckdb_databases() where path is null)"


def is_catalog(kind: type) -> bool:
    return kind.__name__ == "DuckDBPyConnection"


def digest_of_catalog(connection: Any) -> str:
    """Digest its tables with their rows. It raises if the connection is closed."""
    # A cursor is a connection of its own, so asking leaves the project's pending results alone.
    with closing(connection.cursor()) as cursor:
        names = "select database_name, schema_name, table_name, sql from duckdb_tables()"
        found = []
        for *name, definition in cursor.execute(f"{names} where {_IN_MEMORY}").fetchall():
            table = ".".join('"{}"'.format(part.replace('"', '""')) for part in name)
            rows = f"select sum(hash(stepwell_row)) from {table} as stepwell_row"
            found.append((definition, cursor.execute(rows).fetchone()))
    return digest_bytes(ascii(found).encode())
