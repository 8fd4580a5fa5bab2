"""A step is an ordinary function that a pipeline runs in isolation and reuses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from stepwell.authoring.callsite import located, mistake
from stepwell.authoring.context import TaskScope, enter_task, in_task
from stepwell.authoring.definitions import Definition, active_trace
from stepwell.authoring.mapping import Mapped, map_items, map_now
from stepwell.authoring.references import MapReference, Reference, exposed
from stepwell.authoring.signatures import bind, named_parameters, takes_any_keyword
from stepwell.model.names import suggest
from stepwell.model.options import Options
from stepwell.model.units import Duration

P = ParamSpec("P")
R = TypeVar("R")


class StepOptions(TypedDict, total=False):
    """`sw.step` and `sw.command` take these keywords. This type is for editors and checkers."""

    name: str
    tags: Sequence[str]
    cache: bool | None
    max_age: Duration | None
    ignore: Sequence[str]
    env: Sequence[str]
    untracked: Sequence[str]
    observe: str | None
    retries: int
    timeout: Duration | None
    max_parallel: int | None
    allow_failures: float


class Step(Definition, Generic[P, R]):
    """A function that `@sw.step` has marked.

    In a pipeline's body a call gives a reference to the result. Elsewhere it just runs.
    """

    def __init__(
        self, function: Callable[P, R], options: Options, after: Sequence[object] = ()
    ) -> None:
        super().__init__(function, options)
        self._after = tuple(after)
        known = named_parameters(self._signature)
        for name in options.ignore:
            if name not in known and not takes_any_keyword(self._signature):
                raise mistake(
                    f"ignore names '{name}', which isn't a parameter of '{self.name}'",
                    suggest(name, known, "parameters"),
                )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if trace := active_trace():
            arguments = bind(self.name, self._signature, args, kwargs)
            node = trace.add("step", self, self._options, exposed(arguments), self._after)
            return cast(R, Reference(trace, node, self.name, self._return_type))
        if in_task():
            return cast(R, self.__wrapped__(*args, **kwargs))
        enter_task(TaskScope(self.name))
        try:
            return cast(R, self.__wrapped__(*args, **kwargs))
        finally:
            enter_task(None)

    def options(self, *, after: object = None, **options: Unpack[StepOptions]) -> "Step[P, R]":
        """Return a copy with other options. `after` lists results to wait for but not pass."""
        with located():
            changed = self._options.changed(options)
        if after is None:
            waits = list(self._after)
        else:
            waits = list(after) if isinstance(after, list | tuple) else [after]
        return Step(self.__wrapped__, changed, waits)

    def map(self, items: Iterable[Any], /, **fixed: Any) -> Mapped[R]:
        """Run one task for each item, which is passed as the first argument."""
        with located():
            items = map_items(items)
        trace = active_trace()
        if not trace:
            return map_now(self, items, fixed, self._options)
        first = next(iter(self._signature.parameters.values()), None)
        if first is None or first.kind is first.VAR_KEYWORD:
            raise mistake(
                f"'{self.name}' has no parameter to take the item", "Give it a first parameter."
            )
        if first.kind is first.KEYWORD_ONLY:
            arguments = bind(self.name, self._signature, (), {first.name: items, **fixed})
        else:
            arguments = bind(self.name, self._signature, (items,), fixed)
        node = trace.add("map", self, self._options, exposed(arguments), self._after)
        return cast("Mapped[R]", MapReference(trace, node, self.name))


@overload
def step(function: Callable[P, R], /, **options: Unpack[StepOptions]) -> Step[P, R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> Callable[[Callable[P, R]], Step[P, R]]: ...
def step(function: Callable[P, R] | None = None, /, **options: Unpack[StepOptions]) -> object:
    """Make a function a step, as `@sw.step` or `@sw.step(tags=["gpu"], retries=2)`."""
    if "after" in options:
        raise mistake("`after` belongs to a call", "Write step.options(after=[result])(...).")
    with located():
        checked = Options().changed(options)
    if function is None:
        return lambda function: Step(function, checked)
    return Step(function, checked)
