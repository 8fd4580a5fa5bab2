"""Tells what a listing is for, so that a glob counts by the names that it can match."""

from __future__ import annotations

import os
from typing import Any

from .journal import Op
from .paths import look, names_in
from .places import is_noise
from .recorder import Handlers, absolute, caller, module_of, recorder

_SELECTORS = ("_select", "select_", "_iterate_dir", "_iterdir")  # in glob and pathlib
_GO_BETWEENS = frozenset({"glob", "pathlib"})

_patterns: dict[str, set[str]] = {}  # of the globs so far, by the folder where they start
_steps: dict[str, set[str]] = {}  # their fixed parts, which Python 3.12 finds by listing too


def _list(path: Any) -> None:
    folder = absolute(path)
    if not is_noise(folder):
        _note_lister(folder)
        recorder.emit(Op.MATCH, folder, _purpose(folder))
        if not recorder.traced:
            recorder.paths.listed(folder)
            _guess_sizes(folder)


def _note_lister(folder: str) -> None:
    if frame := recorder.asker(_GO_BETWEENS):
        recorder.emit(Op.LISTER, folder, (frame.f_code.co_filename, frame.f_lineno))


def _guess_sizes(folder: str) -> None:
    """No hook sees `DirEntry.stat`, so go by whether the code that lists also says `stat`."""
    frame = recorder.asker()
    if frame is None or "scandir" not in frame.f_code.co_names:
        return
    codes = [frame.f_code, *frame.f_code.co_consts]  # comprehensions may have their own
    if any("stat" in getattr(code, "co_names", ()) for code in codes):
        for name in names_in(folder) or ():
            recorder.paths.note(Op.STAT, f"{folder}/{name.rstrip('/')}")


def _purpose(folder: str) -> list[str] | None:
    """The patterns that a listing is made for: none at all, if it is to delete the folder."""
    frame = caller()
    while frame is not None:
        module, function = module_of(frame).partition(".")[0], frame.f_code.co_name
        if module == "shutil" and function.startswith("_rmtree"):
            return []
        if module not in ("glob", "pathlib") or function == "iterdir":
            return None
        if function.startswith(_SELECTORS):
            # Globs are lazy and may interleave, so any that began at or above it may be asking.
            inside = folder + "/"
            found = [each for base, each in list(_patterns.items()) if inside.startswith(base)]
            return sorted(_steps.get(folder, set()).union(*found)) or None
        frame = frame.f_back
    return None


def _glob(pattern: Any, recursive: bool, root: Any, dir_fd: int | None) -> None:
    text = os.fsdecode(pattern)
    start = "/" if text.startswith("/") else absolute(root or ".", dir_fd)
    _expect(start, text if recursive else text.replace("**", "*"))


def _expect(start: str, pattern: str) -> None:
    parts = [part for part in pattern.split("/") if part]
    fixed = next((n for n, part in enumerate(parts) if not {*"*?["}.isdisjoint(part)), None)
    for n, part in enumerate(parts[:fixed]):
        _steps.setdefault(absolute("/".join([start, *parts[:n]])), set()).add(part)
    if fixed is None:
        return
    base, wild = absolute("/".join([start, *parts[:fixed]])), parts[fixed:]
    if wild[-1] == "**":
        wild.append("*")
    if ".." in wild:
        _patterns["/"] = {"*"}
    if is_noise(base):
        return
    _patterns.setdefault(base.rstrip("/") + "/", set()).update(wild)
    with recorder:
        if look(base) is None:  # the glob may give up without trying to list it
            _note_lister(base)
            recorder.emit(Op.MATCH, base, wild)
            recorder.emit(Op.LOOK, base)


AUDITS: Handlers = {
    "os.listdir": _list,
    "os.scandir": _list,
    "glob.glob/2": _glob,
    "pathlib.Path.glob": lambda base, pattern: _expect(absolute(base), str(pattern)),
    "pathlib.Path.rglob": lambda base, pattern: _expect(absolute(base), f"**/{pattern}"),
}
