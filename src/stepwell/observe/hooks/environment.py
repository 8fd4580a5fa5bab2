"""Notices the environment variables that project code reads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from .journal import WHOLE, Op
from .patches import Patches
from .recorder import recorder

_MAPPINGS = frozenset({"os", "collections", "_collections_abc", "copy"})
# These read what their caller names.
_GO_BETWEENS = _MAPPINGS | {
    *("posixpath", "pathlib", "string", "getpass", "configparser", "json", "pprint"),
    *("click", "typer", "decouple", "dotenv", "dynaconf", "environ", "environs", "envparse"),
    *("omegaconf", "antlr4", "starlette.config"),
}


class _Reads:
    def __init__(self) -> None:
        self.assigned: set[str] = set()  # by project code, so no longer inputs
        self.noted: set[str] = set()
        self.copies: list[str] = []
        self.iterated: dict[Any, Any] = {}

    def get(self, key: Any) -> None:
        name = os.fsdecode(key)
        # A copy fetches each value with the very key that iteration gave it. Only strings of
        # one character are the same object by chance.
        if self.iterated.get(key) is key and (len(name) > 1 or name == "_"):
            return
        if name in self.assigned or name in self.noted:
            return
        if recorder.libraries_count:
            recorder.emit(Op.ENV, name)
        elif recorder.asker(_GO_BETWEENS):
            self.noted.add(name)
            recorder.emit(Op.ENV, name)

    def set(self, key: Any) -> None:
        if not recorder.libraries_count and recorder.asker(_MAPPINGS):
            self.assigned.add(os.fsdecode(key))

    def iterate(self, keys: list[Any]) -> None:
        self.iterated = {key: key for key in keys}
        frame = recorder.asker(_GO_BETWEENS - {"dotenv"})
        if frame is not None:
            token = f"{os.getpid()}:{len(self.copies)}:{id(frame)}"
            self.copies.append(token)
            recorder.emit(Op.ENV_COPY, token, list(_names_in(frame)))


reads = _Reads()


def start_afresh() -> None:
    for memory in (reads.assigned, reads.noted, reads.copies, reads.iterated):
        memory.clear()


def passed_to_child(env: Mapping[Any, Any] | None) -> None:
    """The latest copy of the environment wasn't for reading, if this is what became of it."""
    if env is not None and env is not os.environ and reads.copies:
        names = {os.fsdecode(name) for name in env}
        if 2 * len(names & {os.fsdecode(name) for name in reads.iterated}) > len(reads.iterated):
            recorder.emit(Op.ENV_PASSED, reads.copies.pop())


def _names_in(frame: FrameType) -> Iterator[str]:
    """The variables that this code may look up in its copy."""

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
    get, put, delete = environ.__getitem__, environ.__setitem__, environ.__delitem__
    iterate, show = environ.__iter__, environ.__repr__

    def __getitem__(self: Any, key: Any) -> Any:
        if recorder.listening():
            recorder.run(reads.get, key)
        return get(self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        put(self, key, value)
        if recorder.listening():
            recorder.run(reads.set, key)

    def __delitem__(self: Any, key: Any) -> None:
        if recorder.listening():
            recorder.run(reads.get, key)
        delete(self, key)

    def __iter__(self: Any) -> Iterator[Any]:
        keys = list(iterate(self))
        if recorder.listening():
            recorder.run(reads.iterate, keys)
        return iter(keys)

    def __repr__(self: Any) -> Any:
        if recorder.listening() and recorder.asker(_GO_BETWEENS):
            recorder.emit(Op.ENV, WHOLE)
        return show(self)

    for method in (__getitem__, __setitem__, __delitem__, __iter__, __repr__):
        patches.replace(environ, method.__name__, method)
