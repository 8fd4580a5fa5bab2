"""A reference stands for a result that doesn't exist yet, while a pipeline's body is traced."""

import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from stepwell.authoring.callsite import mistake
from stepwell.authoring.definitions import Trace
from stepwell.authoring.signatures import element_type, field_types, tuple_types
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest

if TYPE_CHECKING:
    from stepwell.model.values import Selector

_DYNAMIC = "a pipeline marked @sw.pipeline(dynamic=True), whose body gets the values"

_REFERENCE_AS_TEXT = re.compile(r"<result of (.+?)>")


def _is_unpacking() -> bool:
    """Tell whether the user's code is unpacking a reference, and not looping over it."""
    from dis import opname

    caller = sys._getframe(2)
    return opname[caller.f_code.co_code[caller.f_lasti]].startswith("UNPACK")


class Reference:
    """A step's call in a pipeline's body gives this. Pass it to other steps, or return it."""

    def __init__(
        self,
        trace: Trace,
        node: str,
        label: str,
        annotation: Callable[[], object] = lambda: None,
        path: tuple["Selector", ...] = (),
    ) -> None:
        self._trace = trace
        self._node = node
        self._label = label  # Messages call the step by this name.
        self._annotation = annotation  # It gives the result's type, and is called only at need.
        self._path = path  # These selectors lead to the part of the result that is meant.

    def _select(self, selector: "Selector", annotation: object) -> "Reference":
        path = (*self._path, selector)
        return Reference(self._trace, self._node, self._label, lambda: annotation, path)

    def _not_a_value(self, use: str, hint: str = "") -> UsageError:
        return mistake(
            f"{use} needs the result of '{self._label}', which doesn't exist until the run",
            hint or f"Do this inside a step, or pass the result to {_DYNAMIC}.",
        )

    def __getitem__(self, key: object) -> "Reference":
        if isinstance(key, slice):
            bounds = [key.start, key.stop, key.step]
            return self._select(("item", [b and operator.index(b) for b in bounds]), None)
        if isinstance(key, Reference):
            raise key._not_a_value("an index")
        if not isinstance(key, str):
            if not hasattr(key, "__index__"):
                raise self._not_a_value(f"indexing by a {type(key).__name__}")
            key = operator.index(key)
        members = tuple_types(self._annotation())
        if members is not None and isinstance(key, int) and not -len(members) <= key < len(members):
            raise mistake(
                f"'{self._label}' returns {len(members)} values, so there is no index {key}",
                "Correct the index, or the step's return annotation.",
            )
        return self._select(("item", key), element_type(self._annotation(), key))

    def __getattr__(self, name: str) -> "Reference":
        if name.startswith("_"):
            raise AttributeError(name)
        fields = field_types(self._annotation())
        if name in fields:
            return self._select(("field", name), fields[name])
        raise self._not_a_value(f"`.{name}`", suggest(name, fields, "fields") if fields else "")

    def __iter__(self) -> Iterator["Reference"]:
        members = tuple_types(self._annotation())
        if members is not None:
            return iter([self[index] for index in range(len(members))])
        if _is_unpacking():
            raise self._not_a_value(
                "unpacking",
                "Annotate the step with a fixed tuple, such as `-> tuple[DataFrame, DataFrame]`, "
                "or index the result.",
            )
        raise self._not_a_value(
            "`for`", f"Use step.map(items) to run a step for each item, or loop in {_DYNAMIC}."
        )

    def __len__(self) -> int:
        members = tuple_types(self._annotation())
        if members is None:
            raise self._not_a_value("len()")
        return len(members)

    def __bool__(self) -> NoReturn:
        raise self._not_a_value(
            "`if`", f"Branch in {_DYNAMIC}, or decide inside a step and `raise sw.Skip(reason)`."
        )

    def __repr__(self) -> str:
        return f"<result of {self._label}>"

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: object) -> "Reference":
        return self


def _refuse(use: str, *methods: str, hint: str = "") -> None:
    """Make these special methods of a reference explain that it isn't a value."""

    def refuse(self: Reference, *_: Any, **__: Any) -> NoReturn:
        raise self._not_a_value(use, hint)

    for method in methods:
        setattr(Reference, f"__{method}__", refuse)


_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
)
_refuse("arithmetic", *_OPERATORS, *(f"r{name}" for name in _OPERATORS), "neg", "abs", "round")
_refuse(
    "a comparison",
    *("lt", "le", "gt", "ge", "eq", "ne", "contains"),
    hint=f"For an `if`, branch in {_DYNAMIC}, or decide inside a step and `raise sw.Skip(reason)`.",
)
_refuse("a conversion to a number", "int", "float", "index")
_refuse("text", "format")
_refuse("a call", "call")
_refuse("an assignment", "setitem")


class MapReference(Reference):
    """This reference stands for the results of `step.map(...)`, in item order."""

    def pairs(self) -> Reference:
        """Give `(item, result)` for each item that gave a result."""
        return self._select(("view", "pairs"), None)

    @property
    def failed(self) -> Reference:
        """This stands for the items that failed."""
        return self._select(("view", "failed"), None)


def exposed(arguments: Mapping[str, object]) -> dict[str, object]:
    """Return the arguments of a traced call, with each reference where the trace can find it.

    A reference inside a generator or in text would go unnoticed, and leave the step without its
    input.
    """
    return {name: _exposed(argument) for name, argument in arguments.items()}


def _exposed(argument: Any) -> object:
    if isinstance(argument, str) and (found := _REFERENCE_AS_TEXT.search(argument)):
        raise mistake(
            f"text needs the result of '{found[1]}', which doesn't exist until the run",
            "Pass the result itself, and make the text inside the step.",
        )
    if isinstance(argument, MappingView):
        return list(argument)  # type: ignore[call-overload]
    if _is_lazy(argument):
        # The calls in `merge(train(a) for a in alphas)` must be made during the trace.
        items = list(argument)
        return items if _holds_reference(items) else (item for item in items)
    return argument


def _is_lazy(argument: object) -> bool:
    if isinstance(argument, GeneratorType):
        return argument.gi_code.co_name == "<genexpr>"
    return isinstance(argument, map | zip | enumerate | filter)


def _holds_reference(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_reference, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Reference)
