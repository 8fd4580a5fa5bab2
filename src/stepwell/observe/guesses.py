"""What the fallback assumes that native code does, since it can't see it."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence

from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.paths import FOLDER, look, tidy
from stepwell.observe.hooks.recorder import recorder
from stepwell.observe.scope import UNLISTED, PathScope

NETWORK_CLIENTS = frozenset(
    {
        *("MySQLdb", "adbc_driver_postgresql", "adbc_driver_snowflake", "confluent_kafka"),
        *("connectorx", "cx_Oracle", "grpc", "ibm_db", "mariadb", "obstore", "oracledb"),
        *("psycopg", "psycopg2", "pycurl", "pymssql", "pyodbc", "turbodbc", "uvloop", "zmq"),
    }
)
_URL_READERS = frozenset({"deltalake", "duckdb", "pandas", "polars", "pyarrow", "rasterio"})
# With only these there is no native reader that might roam through a folder.
_OPEN_IN_PYTHON = frozenset(
    {
        *("PIL", "click", "joblib", "matplotlib", "numpy", "pydantic", "requests", "rich"),
        *("scipy", "sklearn", "tqdm", "yaml"),
    }
)
_MOST_FILES = 10_000


def note_guesses(mentioned: Sequence[str], modules: Collection[str], scope: PathScope) -> None:
    for name in NETWORK_CLIENTS.intersection(modules):
        recorder.emit(Op.UNCHECKABLE, name, "connection")
    for text in dict.fromkeys(part for each in mentioned for part in _candidates(each)):
        if "://" not in text:
            _note_path(text, scope, roams=not _OPEN_IN_PYTHON.issuperset(modules))
        elif not _URL_READERS.isdisjoint(modules) and (host := _remote(text)):
            recorder.emit(Op.UNCHECKABLE, host, "connection")


def resembles_path(text: str) -> bool:
    return "/" in text.strip("/") or re.search(r"[^.\s]\.[A-Za-z]\w{0,9}$", text) is not None


def _candidates(text: str) -> Iterator[str]:
    if text and "\n" not in text and "\0" not in text:
        yield text.removeprefix("file://")
    if "'" in text or '"' in text:  # as in SQL
        yield from (found[1] for found in re.findall(r"""(['"])([^'"\n\0]+)\1""", text))


def _remote(url: str) -> str | None:
    """The scheme and host, without credentials."""
    found = re.match(r"(s3a?|gc?s|az|abfss?|hdfs|hf|https?)://(?:[^/]*@)?([^/?#]+)", url)
    return f"{found[1]}://{found[2]}" if found else None


def _note_path(text: str, scope: PathScope, roams: bool) -> None:
    path = scope.canonical(tidy(os.path.join(os.getcwd(), text)))
    if scope.is_on_the_way(path) or scope.ignores(path):
        return
    state = look(path)
    if state is None and "*" in text:
        if roams and resembles_path(text) and " " not in text:
            _note_glob(text, path, scope)
    elif state is not None and state[0] == FOLDER:
        if roams:
            _note_folder(path, scope)
    elif state is not None or (len(text) < 256 and (roams or resembles_path(text))):
        recorder.paths.note(Op.MENTION, path)


def _note_glob(text: str, pattern: str, scope: PathScope) -> None:
    base = os.path.dirname(pattern[: pattern.index("*")])
    if "/" in pattern[len(base) + 1 :]:
        if not scope.is_on_the_way(base) or base == scope.root:
            _note_folder(base, scope)
        return
    recorder.emit(Op.MATCH, base, [os.path.basename(text)])
    recorder.paths.listed(base)
    for path in glob.glob(glob.escape(base) + pattern[len(base) :]):
        recorder.paths.note(Op.MENTION, path)


def _note_folder(top: str, scope: PathScope) -> None:
    count = 0
    for folder, folders, files in os.walk(top):
        folders[:] = [
            name
            for name in folders
            if name + "/" not in UNLISTED and not scope.ignores(f"{folder}/{name}")
        ]
        count += len(files) + 1
        if count > _MOST_FILES:
            recorder.emit(Op.UNCHECKABLE, top, "path")
            return
        recorder.paths.note(Op.MENTION, folder)
        recorder.emit(Op.MATCH, folder, [])
        recorder.paths.listed(folder)
        for name in files:
            recorder.paths.note(Op.MENTION, f"{folder}/{name}")
