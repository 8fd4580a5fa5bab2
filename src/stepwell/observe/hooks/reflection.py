"""These hooks notice a step looking at its surroundings in ways that open no file.

Libraries read the docstrings and annotations of the project's functions, and the command line.
Any code may ask for the host's name.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import cast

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
    hook_metaclasses()


def watch_arguments() -> None:
    """Move `sys.argv` behind the module's `__getattr__`, so that it stays a plain list."""
    if (arguments := vars(sys).pop("argv", None)) is None:
        return

    def __getattr__(name: str) -> list[str]:
        if name != "argv":
            raise AttributeError(f"module 'sys' has no attribute {name!r}")
        if ARGUMENTS not in _noted and recorder.listening():
            recorder.run(_arguments_used)
        return cast(list[str], arguments)

    vars(sys)["__getattr__"] = __getattr__


class _MetaclassDoc:
    """This takes the place of a metaclass's docstring, which would hide the hook on `type`."""

    def __init__(self, own: object) -> None:
        self._own, self._usual = own, vars(type)["__doc__"]

    def __get__(self, cls: type | None, _metaclass: object = None) -> object:
        return self._own if cls is None else self._usual.__get__(cls)

    def __set__(self, cls: type, text: object) -> None:
        self._usual.__set__(cls, text)

    def __reduce__(self) -> tuple[object, ...]:
        return next, (iter([self._own]),)


def hook_metaclasses() -> None:
    """Hook the docstrings of the classes whose metaclasses are new."""
    if type(vars(type)["__doc__"]) is not property:
        return
    metaclasses: list[type] = type.__subclasses__(type)
    for each in metaclasses:
        metaclasses += type.__subclasses__(each)
        if type(own := vars(each).get("__doc__")) in (str, type(None)):
            with suppress(TypeError):  # It is compiled.
                type.__setattr__(each, "__doc__", _MetaclassDoc(own))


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
    frame = caller()
    if frame and not _takes_first(frame) and recorder.user():
        _noted.add(ARGUMENTS)
        recorder.emit(Op.REFLECT, ARGUMENTS)


def _takes_first(frame: FrameType) -> bool:
    """Tell whether the code is in the middle of `sys.argv[0]`, which is only the program's name."""
    import dis

    later = (e for e in dis.get_instructions(frame.f_code) if e.offset > frame.f_lasti)
    index, use = [*islice(later, 2), None, None][:2]
    is_zero = index is not None and index.opname.startswith("LOAD_") and index.argval == 0
    return is_zero and use is not None and (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]")


AUDITS: Handlers = {"socket.gethostname": _host}
