"""A pipeline is a function that wires steps together."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from stepwell.authoring.callsite import located, mistake
from stepwell.authoring.definitions import Definition, active_trace
from stepwell.authoring.references import Reference, exposed
from stepwell.authoring.signatures import bind
from stepwell.authoring.step import Step
from stepwell.model.options import Options

P = ParamSpec("P")
R = TypeVar("R")

# This holds the exit steps of a pipeline that was called as an ordinary function.
_exits: ContextVar[ExitStack | None] = ContextVar("stepwell_exits", default=None)


class Pipeline(Definition, Generic[P, R]):
    """A function that `@sw.pipeline` has marked.

    Run it with `stepwell run` or `sw.run`. Called directly, it runs its steps in place.
    """

    def __init__(self, function: Callable[P, R], options: Options, dynamic: bool = False) -> None:
        super().__init__(function, options)
        self.dynamic = dynamic

    def _by_value(self) -> tuple[Any, ...]:
        return Pipeline, (self.__wrapped__, self._options, self.dynamic)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if trace := active_trace():
            arguments = bind(self.name, self._signature, args, kwargs)
            if self.dynamic:
                node = trace.add("dynamic", self, self._options, exposed(arguments))
                return cast(R, Reference(trace, node, self.name, self._return_type))
        elif _exits.get() is None:
            with ExitStack() as exits:
                exits.callback(_exits.reset, _exits.set(exits))
                return cast(R, self.__wrapped__(*args, **kwargs))
        return cast(R, self.__wrapped__(*args, **kwargs))


@overload
def pipeline(function: Callable[P, R], /) -> Pipeline[P, R]: ...
@overload
def pipeline(
    *, name: str | None = None, dynamic: bool = False
) -> Callable[[Callable[P, R]], Pipeline[P, R]]: ...
def pipeline(
    function: Callable[P, R] | None = None, /, *, name: str | None = None, dynamic: bool = False
) -> object:
    """Make a function a pipeline. With `dynamic=True` its body waits for its arguments' values."""
    with located():
        options = Options().changed({"name": name})
    if function is None:
        return lambda function: Pipeline(function, options, dynamic)
    return Pipeline(function, options, dynamic)


def on_exit(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Run a step last, whatever happened. `sw.context().status` tells it how the run went."""
    if not isinstance(step, Step):
        raise mistake(
            f"sw.on_exit needs a step, not {step!r}",
            "Pass the step itself, then its arguments: sw.on_exit(notify, channel).",
        )
    arguments = bind(step.name, step._signature, args, kwargs)
    if trace := active_trace():
        options = step._options._replace(cache=False)
        trace.add("step", step, options, exposed(arguments), on_exit=True)
    elif exits := _exits.get():
        exits.callback(step, *args, **kwargs)
    else:
        raise mistake("sw.on_exit belongs in a pipeline's body", "Move the call there.")
