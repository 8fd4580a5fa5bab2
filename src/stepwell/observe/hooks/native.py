"""These hooks notice the queries and the paths that are handed to compiled code.

A query may ask for the date. The paths matter only without the tracer, which would see them opened.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

from .journal import Op
from .patches import Patches
from .paths import FOLDER, UNLISTED, look, resembles_path
from .recorder import Handlers, absolute, is_library, libraries, recorder

_MOST_FILES = 10_000
_LONGEST_PATH = 1024
_PATH_KEYWORD = r"path|file|name|source|database|model|config|^f$"

_COMMENT_OR_TEXT = r"""--[^\n]*|/\*.*?\*/|'(?:[^']|'')*'|"[^"]*\""""
# A column's default is a stamp.
_DATE = (
    r"(?<!default )(?<!default \()(?<![\w.])(current_(date|time|timestamp)\b|localtime(stamp)?\b"
    r"|(now|today|get_current_time\w*|current_local\w+|transaction_timestamp|unixepoch|julianday"
    r"|date|time|datetime)\(\s*\)|age\([^,()]*\)|'now'|strftime\('[^']*'\s*\))"
)
# These find the definitions of a database's views by their names, given the query's receiver.
Views = Callable[[Any], Mapping[str, str]]

_seen: set[str] = set()  # The task has handed over these texts.
# This has the views of each connection by its id. An id may return, but only with a new connection.
_views: dict[int, Mapping[str, str]] = {}


def start_afresh(*_: object) -> None:
    _seen.clear()
    _views.clear()


def install(patches: Patches) -> None:
    patches.once_imported("sqlite3", lambda sqlite3: _hook_sqlite(patches, sqlite3))


def _hook_sqlite(patches: Patches, sqlite3: Any) -> None:
    for owner in (sqlite3.Connection, sqlite3.Cursor):
        for name in ("execute", "executemany", "executescript"):
            patches.before(owner, name, _sqlite_query)


def _sqlite_query(receiver: Any, text: object, parameters: Any = (), /) -> None:
    _queried(_sqlite_views, getattr(receiver, "connection", receiver), [text])
    values = parameters.values() if type(parameters) is dict else parameters
    if type(parameters) in (dict, tuple, list) and any(
        type(v) is str and v == "now" for v in values
    ):
        _queried(None, None, ["'now'"])


def _sqlite_views(connection: Any) -> Mapping[str, str]:
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        rows = cursor.execute("select name, sql from sqlite_master where type = 'view'")
        return {os.fsdecode(name): os.fsdecode(text) for name, text in rows}


def hook_takers(patches: Patches, module: str) -> None:
    """Hook the functions of a loaded module that its adapter names."""
    if not (adapter := _adapter_with_takers(module.partition(".")[0])):
        return
    for takers, hook in (
        (adapter.query_takers, partial(_took_query, adapter.views)),
        (adapter.path_takers, _took_paths),
        (adapter.input_takers, _took_inputs),
        (adapter.client_makers, partial(_made_client, module.partition(".")[0])),
    ):
        for taker in (each for each in takers if each.module == module):
            home = sys.modules[module]
            owner = getattr(home, taker.holder, None) if taker.holder else home
            for name in taker.names.split():
                if hasattr(owner, name):  # Another version of the library may lack it.
                    patches.on_call(owner, name, hook)


@cache
def _adapter_with_takers(package: str) -> Any:
    if not is_library(package):
        return None
    with recorder:  # Loading the adapter is no read of the step's.
        adapter = libraries().adapter_for(package)
    return adapter if adapter.query_takers or adapter.path_takers or adapter.input_takers else None


def _texts(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        for each in value if type(value) in (list, tuple) else [value]:
            if isinstance(each, str | os.PathLike) or (type(each) is bytes and len(each) < 256):
                yield os.fsdecode(each)
            elif type(value) in (list, tuple):
                break  # It is data, which may be large.


def _took_paths(*args: Any, **kwargs: Any) -> None:
    start_afresh()  # It may be about to open a database.
    if not recorder.traced:
        named = (value for name, value in kwargs.items() if re.search(_PATH_KEYWORD, name))
        for text in _texts([*args[:3], *named]):
            note_path(text)


def _took_inputs(*args: Any, **_: Any) -> None:
    for text in (each for each in _texts(args[:1]) if "://" not in each):
        recorder.paths.note(Op.READ, absolute(text))


def _made_client(library: str, *_: object, **__: object) -> None:
    if not recorder.traced:
        recorder.emit(Op.UNCHECKABLE, library, "connection")


def _took_query(views: Views | None, *args: Any, **kwargs: Any) -> None:
    first = kwargs.get("connection") or next(iter(args), None)
    receiver = None if isinstance(first, str | os.PathLike | list) else first
    given = [*args, *kwargs.values()]
    given += [list(each.values()) for each in given if type(each) is dict]
    _queried(views, receiver, list(_texts(given)))


def _queried(views: Views | None, receiver: Any, texts: list[Any]) -> None:
    """Note what some queries read, and the views that they name. A text may be a path instead."""
    texts = [each for each in texts if type(each) is str]
    if not recorder.libraries_count:  # The statements of an import each need their own report.
        texts = [each for each in texts if each not in _seen]
        _seen.update(texts)
    stored = dict(_views_of(views, receiver)) if views and texts else {}
    for text in texts:
        words = set(re.findall(r"\w+", text.lower())) if stored else ()
        texts += [stored.pop(name) for name in [*stored] if name.lower() in words]
        if found := date_in(text):
            recorder.emit(Op.UNCHECKABLE, f"{found} in SQL", "clock")
        for each in () if recorder.traced else paths_in(text):
            note_path(each)
        if re.search(r"(?i)\battach\b", text):
            _views.clear()


def _views_of(views: Views, receiver: Any) -> Mapping[str, str]:
    """Ask once for each connection. Views that are made later pass through the hooks."""
    if id(receiver) not in _views:
        try:
            _views[id(receiver)] = views(receiver)
        except Exception:  # The database is closed or damaged, and the query will say so.
            return {}
    return _views[id(receiver)]


def date_in(query: str) -> str:
    """Return the words with which a query asks for the date, or nothing if it doesn't."""

    def without_prose(found: re.Match[str]) -> str:
        return found[0] if found[0].lower() == "'now'" else "''" * (found[0][0] == "'") or " "

    bare = re.sub(_COMMENT_OR_TEXT, without_prose, query, flags=re.DOTALL)
    found = re.search(_DATE, bare, re.IGNORECASE)
    return found[0] if found else ""


def paths_in(text: str) -> Iterator[str]:
    """Yield a text that may be a path, and the pieces of it that a query may take for one."""
    pieces = [found[1] for found in re.findall(r"""(['"])([^'"\n\0]+)\1""", text)]
    pieces += re.findall(r"(?i)\b(?:from|join)\s+([\w./-]+\.\w+)", text)
    return (each for each in (text, *pieces) if each.strip("./ "))


def note_path(text: str, roams: bool = True) -> None:
    """Note a path that compiled code may use. If it `roams`, folders and globs count too."""
    text = os.path.expanduser(text.removeprefix("file://"))
    if "://" in text:
        if found := re.match(r"(s3a?|gc?s|az|abfss?|hdfs|hf|https?)://(?:[^/]*@)?([^/?#]+)", text):
            recorder.emit(Op.UNCHECKABLE, f"{found[1]}://{found[2]}", "connection")
        return
    if not 0 < len(text) <= _LONGEST_PATH or "\n" in text or "\0" in text:
        return
    if recorder.is_covered(path := absolute(text)):
        return
    state = look(path)
    if state is None and re.search(r"[*?\[]", text):
        if roams and resembles_path(text) and "select " not in text.lower():
            _note_glob(path)
    elif state is not None and state[0] == FOLDER:
        if roams:
            _note_folder(path)
    elif state is not None or (len(text) < 256 and (roams or resembles_path(text))):
        recorder.paths.note(Op.MENTION, path)


def _note_glob(pattern: str) -> None:
    import glob

    base = os.path.dirname(re.split(r"[*?\[]", pattern)[0])
    rest = pattern[len(base) + 1 :]
    if "/" in rest or "**" in rest:
        if base != "/" and not recorder.is_covered(base):
            _note_folder(base)
        return
    recorder.emit(Op.MATCH, base, [rest])
    recorder.paths.listed(base)
    for path in glob.glob(f"{glob.escape(base)}/{rest}"):
        note_path(path)


def _note_folder(top: str) -> None:
    count = 0
    for folder, folders, files in os.walk(top, followlinks=True):
        folders[:] = [
            name
            for name in folders
            if name + "/" not in UNLISTED and not recorder.is_covered(f"{folder}/{name}")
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


AUDITS: Handlers = {"sqlite3.connect/handle": start_afresh}
