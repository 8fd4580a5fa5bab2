"""Notices `os.stat` and its kin, and what only Python can tell about their purpose."""

from __future__ import annotations

import os
from typing import Any

from .journal import UNSTOPPED, Op, raise_if_signalled
from .patches import Hooked, Patches
from .paths import state_of, tidy
from .places import is_noise
from .recorder import absolute, caller, module_of, outside, recorder

_PATH_MODULES = frozenset({"genericpath", "posixpath", "pathlib", "os", "glob"})
_TESTS = frozenset(
    {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
)
_WALKS = frozenset({"realpath", "_joinrealpath", "resolve", "samefile", "ismount", "makedirs"})
_FOLDER_TESTS = frozenset({"isdir", "is_dir"})
# These overwrite a file whatever they find.
_COPIES = frozenset({"copy", "copy2", "copyfile", "_samefile", "_stat", "_islink"})
_QUESTIONS = _TESTS | {"stat", "lstat", "getsize", "getmtime"}
# These lead exactly where the kernel starts a lookup, and make any path an absolute one.
_CWD, _ROOT = "/proc/thread-self/cwd/", "/proc/thread-self/root"


def install(patches: Patches) -> None:
    patches.precede(os, "stat", _stat, _Stat)
    patches.precede(os, "lstat", _lstat, _Stat)
    patches.precede(os, "access", _access)


class _Stat(Hooked):
    """Its answer is all that the tracer would find out, so a plain call isn't stopped for that."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and kwargs.keys() <= {"follow_symlinks"}
        if is_plain and recorder.traced and recorder.listening():
            if hasattr(type(args[0]), "__fspath__"):
                args = (os.fspath(args[0]),)
            if type(args[0]) is str and (answer := self._unstopped(args[0], kwargs)):
                return answer
        if recorder.listening():
            recorder.run(self._before, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _unstopped(self, name: str, options: dict[str, Any]) -> os.stat_result | None:
        """None leaves it to the usual way, as for any error but a missing file."""
        if not name or ".." in name or name.endswith(("/", ".")):
            return None
        start = _ROOT if name[0] == "/" else _CWD
        follows = self._before is _stat and options.get("follow_symlinks", True)
        op = Op.STAT if follows else Op.LSTAT
        try:
            path = tidy(name if start is _ROOT else f"{os.getcwd()}/{name}")
        except OSError as error:
            raise_if_signalled(error)
            return None
        try:
            found: os.stat_result = self.__wrapped__(start + name, dir_fd=UNSTOPPED, **options)
        except FileNotFoundError as error:
            if not self._reaches(start):
                return None
            recorder.run(_answered, path, op, None)
            error.filename = name
            raise
        except OSError as error:
            raise_if_signalled(error)
            return None
        except (ValueError, TypeError):
            return None
        recorder.run(_answered, path, op, found)
        return found

    def _reaches(self, start: str) -> bool:
        try:
            return bool(self.__wrapped__(start, dir_fd=UNSTOPPED))
        except OSError as error:
            raise_if_signalled(error)
            return False


def _answered(path: str, op: str, found: os.stat_result | None) -> None:
    if not is_noise(path):
        _note_purpose(path, op)
        recorder.emit(op, path, found and state_of(found))


def _stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> None:
    if not isinstance(path, int):
        _looked(absolute(path, dir_fd), Op.STAT if follow_symlinks else Op.LSTAT)


def _lstat(path: Any, *, dir_fd: int | None = None) -> None:
    _looked(absolute(path, dir_fd), Op.LSTAT)


def _access(path: Any, mode: int, *, dir_fd: int | None = None, **_: bool) -> None:
    _looked(absolute(path, dir_fd), Op.LOOK)


def _looked(path: str, op: str) -> None:
    if not is_noise(path):
        _note_purpose(path, op)
        if not recorder.traced:
            recorder.paths.note(op, path, follow=op != Op.LSTAT)


def _note_purpose(path: str, op: str) -> None:
    frame, through = caller(), []
    while frame is not None and module_of(frame).partition(".")[0] in _PATH_MODULES:
        through.append(frame.f_code.co_name)
        frame = outside(frame.f_back)
    if op != Op.LOOK and not (_TESTS.isdisjoint(through) and _WALKS.isdisjoint(through)):
        recorder.emit(Op.PROBE, path)
    is_copy = frame and module_of(frame) == "shutil" and frame.f_code.co_name in _COPIES
    if is_copy or not _WALKS.isdisjoint(through):
        recorder.emit(Op.ASIDE, path, True)
    elif not _FOLDER_TESTS.isdisjoint(through):
        recorder.emit(Op.ASIDE, path, False)
    if frame and _QUESTIONS.issuperset(through) and recorder.runs_project(frame):
        recorder.emit(Op.ASK, path, (frame.f_code.co_filename, frame.f_lineno))
