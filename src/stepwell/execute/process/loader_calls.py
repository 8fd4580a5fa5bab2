"""Tells whether the call that an item makes to a loader is one that other items would make too."""

import dis
import os
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from stepwell.authoring.data import Data
from stepwell.fingerprint.generators import project_modules
from stepwell.fingerprint.values.names import SCALARS
from stepwell.observe.hooks.recorder import outside, recorder


class LoaderCall(NamedTuple):
    """This is one call of a loader. All items of the map get the arguments that are `fixed`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fixed: Mapping[str, object]
    is_method: bool

    @property
    def owners(self) -> tuple[Any, ...]:
        """Give the class, or the object in a global, that a method is called on."""
        first = self.args[: self.is_method]
        if first and not issubclass(type(first[0]), type):
            values = (each for e in project_modules().values() for each in vars(e).values())
            return (
                first if hasattr(first[0], "__dict__") and id(first[0]) in map(id, values) else ()
            )
        return first

    def key(self) -> Hashable:
        """Return what tells the call from others, or None if its arguments can't."""
        args, kwargs = self.args, self.kwargs
        key = args, *kwargs.items(), *map(type, (*args, *kwargs.values()))
        with suppress(Exception):
            hash(key)
            return key
        return None

    def label(self) -> str | None:
        """Spell the arguments as they would be in any process and run, if that can be done."""
        with suppress(TypeError):
            return self._spelled((self.args, *self.kwargs.items()))
        return None

    def is_fixed(self) -> bool:
        """Tell whether every item would pass these, as a global keeps no key to tell them apart."""
        given = [*self.args[len(self.owners) :], *self.kwargs.values()]
        others = [each for each in given if self._name_of(each) is None]
        frame = outside(sys._getframe(1))
        if not (others and frame):
            return not others
        constants = set(map(id, _constants(frame)))
        return constants.issuperset(map(id, others)) and is_unconditional()

    def _name_of(self, value: object) -> str | None:
        """Name the fixed argument that a value is, or that it is a path within."""
        for name, each in self.fixed.items():
            if each is value:
                return name
            path = getattr(each._binding, "path", "") if isinstance(each, Data) else ""
            if path and isinstance(value, str | PurePath) and f"{value}/".startswith(f"{path}/"):
                return name + str(value).removeprefix(str(path))
        return None

    def _spelled(self, value: Any) -> str:
        kind = type(value)
        if kind is tuple:
            return f"({','.join(map(self._spelled, value))})"
        if kind in SCALARS and kind is not str:
            return repr(value)
        if issubclass(kind, type):
            return str(value.__qualname__)
        if name := self._name_of(value):
            return name
        if isinstance(value, str | PurePath) and "/.stepwell/" not in str(value):
            return repr(str(value).removeprefix(os.getcwd()))
        raise TypeError


def is_unconditional() -> bool:
    """Tell whether the project's code has come here without passing a branch, as any item would."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "stepwell.execute.process.task":
        if recorder.runs_project(frame):
            for each in dis.get_instructions(frame.f_code):
                is_branch = "_IF_" in each.opname or each.opname == "FOR_ITER"
                if (is_branch and each.offset < frame.f_lasti) or each.opname == "CHECK_EXC_MATCH":
                    return False
        frame = frame.f_back
    return True


def _constants(frame: FrameType) -> Iterator[object]:
    """Yield the constants and globals that some code spells, unless a variable has the same."""
    code, variables = frame.f_code, [*frame.f_locals.values()]
    for each in (*code.co_consts, *map(frame.f_globals.get, code.co_names)):
        if not any(each is variable for variable in variables):
            yield each
