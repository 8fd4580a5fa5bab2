"""These hooks notice the environment variables that the project's code and libraries read."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

from .journal import UNVOUCHED, WHOLE, Op
from .patches import Patches
from .recorder import caller, has_flag, is_library, libraries, module_of, outside, recorder

_MAPPINGS = frozenset({"os", "collections", "_collections_abc", "copy"})
# These standard modules read what their caller names.
_RELAYS = _MAPPINGS | {
    "posixpath",
    "pathlib",
    "string",
    "getpass",
    "configparser",
    "json",
    "pprint",
}


class _VariableReads:
    """This decides which uses of `os.environ` are reads by the project, during one task.

    Its methods are the hooks of that mapping's methods.
    """

    def __init__(self) -> None:
        self.assigned: set[str] = set()  # The project has set these, so they are no inputs.
        self.noted: set[str] = set()
        self.noted_for_libraries: set[str] = set()
        self.copies: list[str] = []  # Each token stands for one copy of the environment.
        self.iterated: dict[Any, Any] = {}  # The last iteration gave these very keys.

    def get(self, _environ: object, key: Any) -> None:
        name = os.fsdecode(key)
        # A copy fetches each value with the very key that iteration gave it. Only strings of
        # one character are the same object by chance.
        if self.iterated.get(key) is key and (len(name) > 1 or name == "_"):
            return
        if name in self.assigned or name in self.noted:
            return
        if recorder.libraries_count:
            recorder.emit(Op.ENV, name)
        elif _asker():
            self.noted.add(name)
            recorder.emit(Op.ENV, name)
        elif name not in self.noted_for_libraries and _reader():
            self.noted_for_libraries.add(name)
            recorder.emit(Op.LIBRARY_ENV, UNVOUCHED * _is_unvouched() + name)

    def set(self, _result: None, _environ: object, key: Any, _value: object) -> None:
        if not recorder.libraries_count and recorder.asker(_MAPPINGS):
            self.assigned.add(os.fsdecode(key))

    def show(self, _environ: object) -> None:
        if _asker():
            recorder.emit(Op.ENV, WHOLE)

    def iterate(self, keys: list[Any]) -> None:
        self.iterated = {key: key for key in keys}
        asker = _asker()
        frame = asker or _reader()
        if frame is None or _is_library_copy(frame):
            return
        names, package = list(_names_in(frame)), module_of(frame).partition(".")[0]
        if not asker:  # It may be looking for the variables that start with one of its texts.
            for name in {*names, f"{package.upper()}_"}:
                recorder.emit(Op.LIBRARY_ENV, name + "*" * name.endswith("_"))
            if not is_library(package) or not recorder.user():
                return
        token = f"{os.getpid()}:{len(self.copies)}:{id(frame)}"
        self.copies.append(token)
        recorder.emit(Op.ENV_COPY, token, names if asker else None)


reads = _VariableReads()


def _asker() -> FrameType | None:
    return recorder.asker(_RELAYS, "variable_relays")


def _reader() -> FrameType | None:
    """Return the frame of the library or the standard module that reads, unless it only logs."""
    frame = caller()
    while frame is not None and module_of(frame).partition(".")[0] in _RELAYS:
        frame = outside(frame.f_back)
    package = module_of(frame).partition(".")[0]
    return None if package == "stepwell" or has_flag(package, "is_quiet") else frame


def _is_unvouched() -> bool:
    frame = recorder.user()
    return frame is not None and not recorder.runs_project(frame)


def _is_library_copy(asker: FrameType) -> bool:
    """Tell whether a library makes this copy whose `variable_readers` say what it uses of it."""
    frame = caller()
    while frame is not None and frame is not asker.f_back:
        if _readers_of(module_of(frame).partition(".")[0]):
            return True
        frame = frame.f_back
    return False


def start_afresh() -> None:
    """Forget what the task before this one has read and set."""
    for memory in vars(reads).values():
        memory.clear()


def passed_to_child(env: Mapping[Any, Any] | None) -> None:
    """Take back the latest copy of the environment, if it only served to start this child."""
    if env is not None and env is not os.environ and reads.copies:
        names = {os.fsdecode(name) for name in env}
        if 2 * len(names & {os.fsdecode(name) for name in reads.iterated}) > len(reads.iterated):
            recorder.emit(Op.ENV_PASSED, reads.copies.pop())


def _names_in(frame: FrameType) -> Iterator[str]:
    """Yield the variables that this code may look up in its copy."""

    def strings(value: object) -> Iterator[str]:
        if isinstance(value, str) and value.isidentifier() and value.isupper():
            yield value
        elif isinstance(value, CodeType):
            yield from strings(value.co_consts)
        elif isinstance(value, tuple):
            for item in value:
                yield from strings(item)

    yield from strings(frame.f_code)
    yield from strings(tuple(frame.f_globals.get(name) for name in frame.f_code.co_names))


def install(patches: Patches) -> None:
    environ: Any = type(os.environ)
    iterate = environ.__iter__

    def __iter__(self: Any) -> Iterator[Any]:
        keys = list(iterate(self))
        if recorder.listening():
            recorder.run(reads.iterate, keys)
        return iter(keys)

    patches.replace(environ, "__iter__", __iter__)
    patches.before(environ, "__getitem__", reads.get)
    patches.before(environ, "__delitem__", reads.get)
    patches.after(environ, "__setitem__", reads.set)
    patches.before(environ, "__repr__", reads.show)


def hook_readers(patches: Patches, module: str) -> None:
    """Hook the methods with which a loaded module picks variables from a copy of them all."""
    for reader in _readers_of(module.partition(".")[0]):
        if reader.module == module:
            holder = getattr(sys.modules[module], reader.holder, None)
            if hasattr(holder, reader.method):
                patches.before(holder, reader.method, partial(_picking, reader.names))


@cache
def _readers_of(package: str) -> Any:
    if not is_library(package):
        return ()
    with recorder:  # Loading the adapter is no read of the step's.
        return libraries().adapter_for(package).variable_readers


def _picking(names: Callable[[Any], Iterable[str]], owner: Any, /, *_: Any, **__: Any) -> None:
    try:
        found = list(names(owner))
    except Exception:  # This version of the library has other insides.
        found = [WHOLE]
    for name in found:
        recorder.emit(Op.ENV, name)
