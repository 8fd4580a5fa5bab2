"""Steps and pipelines are both definitions, whose calls go to a trace while a body is traced."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, cast
from weakref import WeakSet

from stepwell.authoring.callsite import call_site, mistake
from stepwell.authoring.signatures import evaluated, signature_of
from stepwell.model.options import Options

if TYPE_CHECKING:
    from stepwell.model.graph import NodeKind

_defined: "WeakSet[Definition]" = WeakSet()


def defined() -> list["Definition"]:
    """List every step and pipeline that this process knows."""
    return list(_defined)


class Definition:
    """A function with a name and options, as the base of steps and pipelines.

    It looks like the function to introspection. Its own attributes start with an underscore, so
    that users aren't offered them, and Stepwell's other modules may use them.
    """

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
        """Pickle it by name where its module has it, and else by value."""
        return self.__qualname__ if self._importable() else self._by_value()

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"


class Trace(Protocol):
    """A trace takes the calls of a pipeline's body in place of running them.

    `loading.tracer.GraphTracer` is the real one. This protocol keeps it out of what pipelines
    import.
    """

    dynamic: bool  # The body is a dynamic pipeline's, so it has the values of its arguments.

    def add(
        self,
        kind: "NodeKind",
        definition: Definition,
        options: Options,
        arguments: Mapping[str, object],
        after: Sequence[object] = (),
        on_exit: bool = False,
    ) -> str:
        """Record a call with its arguments as they are now, and return the node's id."""


_active: ContextVar[Trace | None] = ContextVar("stepwell_trace", default=None)


def active_trace() -> Trace | None:
    return _active.get()


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Send the calls of steps to a trace for a while."""
    token = _active.set(trace)
    try:
        yield
    finally:
        _active.reset(token)
