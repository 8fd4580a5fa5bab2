"""These hooks notice a step looking at its surroundings in ways that open no file.

Libraries read the docstrings and annotations of the project's functions, and the command line.
Any code may ask for the host's name.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from .journal import ANNOTATIONS, ARGUMENTS, DOCSTRINGS, Op
from .patches import Patches
from .recorder import Handlers, caller, module_of, recorder

# These only pass a definition's texts on to a wrapper or a copy.
_COPIERS = frozenset({"functools", "dataclasses", "enum", "abc", "contextlib", "cloudpickle"})

_noted: set[str] = set()


def start_afresh() -> None:
    _noted.clear()


def install(patches: Patches) -> None:
    patches.on_attribute(os.uname_result, "nodename", _host)
    patches.once_imported("platform", lambda platform: _hook_platform(patches, platform))
    if not recorder.code_is_tracked:  # Its files count whole, and its parent chose its arguments.
        return
    patches.on_attribute(FunctionType, "__doc__", _of_function(DOCSTRINGS))
    patches.on_attribute(FunctionType, "__annotations__", _of_function(ANNOTATIONS))
    patches.on_attribute(type, "__doc__", _of_class)


def watch_arguments() -> None:
    """Put the watched list in place. A call's state may have brought another."""
    if type(sys.argv) is list:
        sys.argv = _Arguments(sys.argv)


def _hook_platform(patches: Patches, platform: ModuleType) -> None:
    patches.on_attribute(platform.uname_result.__base__, "node", _host)


def _host(_: object = None) -> None:
    if "host" not in _noted and recorder.user():
        _noted.add("host")
        recorder.note_read("host", "", os.uname().nodename)


def _of_function(subject: str) -> Callable[[FunctionType], None]:
    def hook(function: FunctionType) -> None:
        if subject not in _noted and recorder.is_project(function.__code__.co_filename):
            _reflected(subject)

    return hook


def _of_class(cls: type) -> None:
    if DOCSTRINGS not in _noted:
        name = vars(cls).get("__module__")
        module = sys.modules.get(name) if type(name) is str else None
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if name == "__main__" or (file and recorder.is_project(file)):
            _reflected(DOCSTRINGS)


def _reflected(subject: str) -> None:
    frame = caller()
    # The key covers what the project's own code spells, and `@property` copies a docstring too.
    if frame is None or recorder.runs_project(frame):
        return
    if _COPIERS.isdisjoint(module_of(frame).split(".")) and recorder.user():
        _noted.add(subject)
        recorder.emit(Op.REFLECT, subject)


def _arguments_used() -> None:
    if ARGUMENTS not in _noted and recorder.user():
        _noted.add(ARGUMENTS)
        recorder.emit(Op.REFLECT, ARGUMENTS)


def _watched(name: str) -> Any:
    def method(self: list[str], *args: Any) -> Any:
        if args != (0,) and recorder.listening():  # The first is only the program's name.
            recorder.run(_arguments_used)
        return getattr(list, name)(self, *args)

    return method


class _Arguments(list[str]):
    """This stands in for `sys.argv`, and notes who looks into it."""

    __getitem__, __iter__ = _watched("__getitem__"), _watched("__iter__")
    __len__, __contains__ = _watched("__len__"), _watched("__contains__")
    copy, index, __add__ = _watched("copy"), _watched("index"), _watched("__add__")

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return list, (list.copy(self),)


AUDITS: Handlers = {"socket.gethostname": _host}
