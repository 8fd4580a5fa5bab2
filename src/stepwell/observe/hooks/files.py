"""Notices calls on paths, and what only Python can tell about their purpose."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from .journal import Op
from .patches import Patches
from .places import is_noise
from .recorder import absolute, caller, module_of, outside, recorder

_PATH_MODULES = frozenset({"genericpath", "posixpath", "pathlib", "os", "glob"})
_TESTS = frozenset(
    {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
)
_WALKS = frozenset({"realpath", "_joinrealpath", "resolve", "samefile", "ismount", "makedirs"})
_QUESTIONS = _TESTS | {"stat", "lstat", "getsize", "getmtime"}

_patterns: dict[str, set[str]] = {}  # of the globs so far, by the folder where they start


def install(patches: Patches) -> None:
    patches.precede(os, "stat", _stat)
    patches.precede(os, "lstat", _lstat)
    patches.precede(os, "access", _access)

    def silence(name: str, *functions: str) -> None:
        def patch(module: Any) -> None:
            for function in functions:
                *holder, attribute = function.split(".")
                patches.silence(getattr(module, holder[0]) if holder else module, attribute)

        patches.once_imported(name, patch)

    # A warning or a logged traceback quotes source, and a look-up of metadata lists sys.path.
    silence("linecache", "updatecache", "checkcache")
    silence("inspect", "getsourcefile", "getmodule")
    silence("importlib.metadata", "FastPath.search")


def install_untraced(patches: Patches) -> None:
    patches.precede(os, "readlink", _readlink)
    patches.precede(os, "open", _os_open)


def _stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> None:
    if not isinstance(path, int):
        _looked(absolute(path, dir_fd), Op.STAT if follow_symlinks else Op.LSTAT)


def _lstat(path: Any, *, dir_fd: int | None = None) -> None:
    _looked(absolute(path, dir_fd), Op.LSTAT)


def _access(path: Any, mode: int, *, dir_fd: int | None = None, **_: bool) -> None:
    _looked(absolute(path, dir_fd), Op.LOOK)


def _readlink(path: Any, *, dir_fd: int | None = None) -> None:
    recorder.paths.note(Op.LSTAT, absolute(path, dir_fd), follow=False)


def _looked(path: str, op: str) -> None:
    if is_noise(path):
        return
    frame, through = caller(), []
    while frame is not None and module_of(frame).partition(".")[0] in _PATH_MODULES:
        through.append(frame.f_code.co_name)
        frame = outside(frame.f_back)
    if op != Op.LOOK and not (_TESTS.isdisjoint(through) and _WALKS.isdisjoint(through)):
        recorder.emit(Op.PROBE, path)
    if frame and _QUESTIONS.issuperset(through) and recorder.is_project(frame.f_code.co_filename):
        recorder.emit(Op.ASK, path, (frame.f_code.co_filename, frame.f_lineno))
    if not recorder.traced:
        recorder.paths.note(op, path, follow=op != Op.LSTAT)


def _os_open(path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
    recorder.paths.opened(absolute(path, dir_fd), flags)


def _open(path: Any, mode: str | None, flags: int) -> None:
    # The event of `os.open` has no mode. It lacks `dir_fd` too, so that has a hook of its own.
    if not isinstance(path, int) and mode is not None:
        recorder.paths.opened(absolute(path), flags)


def _list(path: Any) -> None:
    folder = absolute(path)
    if is_noise(folder):
        return
    patterns = _purpose(folder)
    if patterns is not None:
        recorder.emit(Op.MATCH, folder, patterns)
    if not recorder.traced:
        recorder.paths.listed(folder)


def _purpose(folder: str) -> list[str] | None:
    """The patterns that a listing is made for: none at all, if it is to delete the folder."""
    frame = caller()
    while frame is not None:
        module, function = module_of(frame).partition(".")[0], frame.f_code.co_name
        if module == "shutil" and function.startswith("_rmtree"):
            return []
        if module not in ("glob", "pathlib") or function == "iterdir":
            return None
        if function.startswith(("_select", "select_", "_iterate_dir", "_iterdir")):
            inside = folder + "/"
            found = [each for base, each in list(_patterns.items()) if inside.startswith(base)]
            return sorted(set().union(*found)) or None
        frame = frame.f_back
    return None


def _glob(pattern: Any, recursive: bool, root: Any, dir_fd: int | None) -> None:
    parts = os.fsdecode(pattern).split("/")
    fixed = next((n for n, part in enumerate(parts) if not {*"*?["}.isdisjoint(part)), None)
    if fixed is not None:
        base = os.path.join(os.fsdecode(root or "."), "/".join([*parts[:fixed], ""]))
        rest = [part if recursive or part != "**" else "*" for part in parts[fixed:]]
        _expect(absolute(base, dir_fd), rest)


def _expect(base: str, parts: list[str]) -> None:
    if ".." in parts:
        base, parts = "/", ["*"]
    parts = [part for part in parts if part] or ["*"]
    if parts[-1] == "**":
        parts.append("*")
    _patterns.setdefault(base.rstrip("/") + "/", set()).update(parts)


def _temporary(path: Any) -> None:
    name = absolute(path)
    folder = sys.modules["tempfile"].tempdir
    if folder is not None and os.path.dirname(name) == absolute(folder):
        recorder.emit(Op.TEMPORARY, name)


def _database(name: Any) -> None:
    path = os.fsdecode(name)
    if path.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        address = urlsplit(path)
        path = "" if "mode=memory" in address.query else unquote(address.path)
    if path not in ("", ":memory:"):
        recorder.paths.note(Op.UPDATE, absolute(path))
        recorder.paths.note(Op.UPDATE, absolute(path + "-wal"))


def _library(name: Any) -> None:
    if name is not None and "/" in os.fsdecode(name):
        recorder.paths.note(Op.READ, absolute(name))


def _remove(path: Any, dir_fd: int) -> None:
    recorder.paths.removed(absolute(path, dir_fd))


Handlers = dict[str, Callable[..., object]]

AUDITS: Handlers = {
    "os.listdir": _list,
    "os.scandir": _list,
    "glob.glob/2": _glob,
    "pathlib.Path.glob": lambda base, glob: _expect(absolute(base), str(glob).split("/")),
    "pathlib.Path.rglob": lambda base, glob: _expect(absolute(base), f"**/{glob}".split("/")),
    "tempfile.mkstemp": _temporary,
    "tempfile.mkdtemp": _temporary,
}
UNTRACED_AUDITS: Handlers = {
    "open": _open,
    "os.remove": _remove,
    "os.rmdir": _remove,
    "os.chdir": lambda path: recorder.paths.entered(absolute(path)),
    "os.mkdir": lambda path, _, fd: recorder.paths.note(Op.MKDIR, absolute(path, fd)),
    "os.truncate": lambda path, _: recorder.paths.note(Op.UPDATE, absolute(path)),
    "os.rename": lambda a, b, at, to: recorder.paths.renamed(absolute(a, at), absolute(b, to)),
    "os.link": lambda a, b, at, to: recorder.paths.hardlinked(absolute(a, at), absolute(b, to)),
    "os.symlink": lambda a, b, to: recorder.paths.symlinked(os.fsdecode(a), absolute(b, to)),
    "sqlite3.connect": _database,
    "ctypes.dlopen": _library,
}
