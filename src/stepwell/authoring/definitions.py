"""What steps and pipelines have in common."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, cast
from weakref import WeakSet

from stepwell.authoring.annotations import evaluated, signature_of
from stepwell.authoring.callsite import call_site, mistake
from stepwell.model.options import Options

_defined: "WeakSet[Definition]" = WeakSet()


def defined() -> list["Definition"]:
    """Every step and pipeline that this process knows."""
    return list(_defined)


class Definition:
    """A function with a name and options. It looks like the function to introspection."""

    __wrapped__: Callable[..., Any]
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function):
            raise mistake(
                f"{function!r} isn't a function",
                'Options are given by name: @sw.step(name="train").',
            )
        functools.update_wrapper(cast(Any, self), function, updated=())
        inner = function.func if isinstance(function, functools.partial) else function
        name = options.name or getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self._options = options._replace(name=name)
        self._signature = signature_of(function)
        self._where = call_site()
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise mistake(
                f"'{name}' is a generator, whose result can't be stored",
                "Return a list in place of `yield`.",
            )
        _defined.add(self)

    @property
    def name(self) -> str:
        return self._options.name

    def _return_type(self) -> object:
        return evaluated(self._signature.return_annotation, self.__wrapped__)

    def _importable(self) -> bool:
        module = sys.modules.get(self.__module__)
        return getattr(module, getattr(self, "__qualname__", ""), None) is self

    def _by_value(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._options)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__ if self._importable() else self._by_value()

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"
