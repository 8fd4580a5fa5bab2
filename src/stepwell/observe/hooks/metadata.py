"""These hooks notice a step looking at a file's times, permissions or owner.

A stat call doesn't tell which of its fields will be used, so the hooks are on the fields.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from stat import S_ISREG, ST_MODE
from types import FrameType
from typing import Any

from .journal import Op
from .patches import Patches
from .paths import (
    ACCESS,
    CTIME,
    EXECUTABLE,
    MTIME,
    OWNER,
    PERMISSIONS,
    aspect_of,
    is_noise,
    path_of,
    state_of,
)
from .recorder import absolute, caller, has_flag, libraries, module_of, recorder

_FIELDS = {
    **dict.fromkeys(("st_mtime", "st_mtime_ns"), MTIME),
    **dict.fromkeys(("st_ctime", "st_ctime_ns", "st_birthtime"), CTIME),
    **dict.fromkeys(("st_uid", "st_gid"), OWNER),
    "st_mode": PERMISSIONS,
}
_READING_TIMES = ("st_atime", "st_atime_ns")
# `os.stat(path)[stat.ST_MTIME]` passes by the fields, but the code has to spell the name.
_INDEXES = {name.upper(): aspect for name, aspect in _FIELDS.items()}
# These take only the file's type from its mode.
_TYPE_TESTS = frozenset({"genericpath", "posixpath", "pathlib", "os", "glob"})
# These put a file's mode into a copy or an archive.
_COPIERS = frozenset(
    {"shutil.copymode", "shutil.copystat", "tarfile.gettarinfo", "zipfile.from_file"}
)

# By device and inode, this has the path of each file that the task has looked at.
_paths: dict[tuple[int, int], str] = {}


def start_afresh() -> None:
    _paths.clear()


def install(patches: Patches) -> None:
    for name, aspect in _FIELDS.items():
        patches.on_attribute(os.stat_result, name, partial(_field, aspect))
    for name in _READING_TIMES:
        patches.on_attribute(os.stat_result, name, _reading_time)
    patches.after(os.DirEntry, "stat", _entry)


def remember(path: str, found: os.stat_result) -> None:
    """Keep the path of a stat call's answer, for the hooks on its fields."""
    _paths[found.st_dev, found.st_ino] = path
    if (frame := caller()) and not _INDEXES.keys().isdisjoint(frame.f_code.co_names):
        for name in _INDEXES.keys() & frame.f_code.co_names:
            _field(_INDEXES[name], found)


def note_access(path: str, mode: int) -> None:
    """Note a question of what the user may do with a file."""
    if mode != os.F_OK and recorder.user():
        with recorder, suppress(OSError):
            recorder.emit(Op.METADATA, path, (ACCESS, aspect_of(ACCESS, path), False))


def _entry(found: os.stat_result, entry: os.DirEntry[Any], follow_symlinks: bool = True) -> None:
    # An entry of a listing by descriptor has only its name.
    if entry.path != entry.name and not is_noise(path := absolute(entry.path)):
        remember(path, found)
        if not recorder.traced:
            recorder.emit(Op.STAT if follow_symlinks else Op.LSTAT, path, state_of(found))


def _field(aspect: str, found: os.stat_result) -> None:
    frame = caller()
    package = module_of(frame).partition(".")[0]
    if (aspect == PERMISSIONS and package in _TYPE_TESTS) or _is_incidental(frame, package):
        return
    is_copier = frame and f"{package}.{frame.f_code.co_name}" in _COPIERS
    is_copied = is_copier and aspect == PERMISSIONS and S_ISREG(found[ST_MODE])
    aspect = EXECUTABLE if is_copied else aspect
    if (is_copied or recorder.user()) and (path := _path_of(found)):
        recorder.emit(Op.METADATA, path, (aspect, aspect_of(aspect, path, found), False))


def _is_incidental(frame: FrameType | None, package: str) -> bool:
    """Tell whether a library fetches all fields, while its caller has asked for something else."""
    if not has_flag(package, "timeless_functions"):
        return False
    while frame and module_of(frame.f_back).partition(".")[0] == package:
        frame = frame.f_back
    if not (frame and frame.f_code.co_name in libraries().adapter_for(package).timeless_functions):
        return False
    return not (frame.f_locals.get("detail") or frame.f_locals.get("kwargs", {}).get("detail"))


def _reading_time(found: os.stat_result) -> None:
    if recorder.user() and _path_of(found):
        recorder.emit(Op.UNCHECKABLE, "a file's time of access", "clock")


def _path_of(found: os.stat_result) -> str | None:
    """Return the path that was looked at, unless it never counts. `os.fstat` doesn't give one."""
    if path := _paths.get((found.st_dev, found.st_ino)):
        return path
    with recorder:
        for fd in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if os.path.samestat(os.fstat(fd), found) and (path := path_of(fd)):
                    return None if is_noise(path) else path
    return None
