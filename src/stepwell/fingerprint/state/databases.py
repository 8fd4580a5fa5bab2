"""The content of the project's in-memory SQLite databases, which a body or a script may fill."""

import gc
import sys
from contextlib import closing, suppress
from typing import Any

from stepwell.fingerprint.state.snapshots import Finder, Path, Snapshot


class Databases:
    """The connections that a snapshot leads to."""

    def __init__(self, snapshot: Snapshot) -> None:
        kind = getattr(sys.modules.get("sqlite3"), "Connection", ())
        values = (place.value for place in snapshot.places.values())
        found = (each for each in values if issubclass(type(each), kind))
        self._connections = {path: each for each in found if (path := snapshot.path_of(each))}
        self._latest: dict[Path, tuple[object, bytes]] = {}

    def read(self) -> dict[Path, bytes]:
        """It is asked at each call of a body, so it copies a database only after a change."""
        for path, each in self._connections.items():
            with suppress(sys.modules["sqlite3"].Error):  # it is closed, or another thread's
                if not _pragma(each, "database_list")[2]:
                    version = (
                        each.total_changes,
                        each.in_transaction,
                        _pragma(each, "schema_version"),
                    )
                    if path not in self._latest or self._latest[path][0] != version:
                        is_empty = not _pragma(each, "page_count")[0]
                        self._latest[path] = version, b"" if is_empty else each.serialize()
        return {path: content for path, (_, content) in self._latest.items()}


def _pragma(connection: Any, name: str) -> Any:
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        return cursor.execute(f"pragma {name}").fetchone()


def write_databases(contents: dict[Path, Any]) -> None:
    import sqlite3

    for path, content in contents.items():
        # One that the body has closed or replaced is of no use to the step.
        with suppress(LookupError, sqlite3.ProgrammingError):
            if isinstance(connection := Finder().find(path), sqlite3.Connection):
                with closing(sqlite3.connect(":memory:")) as source:
                    if content:
                        source.deserialize(content)
                    for each in gc.get_referrers(connection):  # unread rows would block the backup
                        if isinstance(each, sqlite3.Cursor):
                            with suppress(sqlite3.Error):
                                each.fetchall()
                    connection.commit()
                    source.backup(connection)
