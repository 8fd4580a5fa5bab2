"""Stand-ins for results that don't exist yet."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from stepwell.authoring.annotations import element_type, field_types, tuple_types
from stepwell.authoring.callsite import mistake
from stepwell.authoring.tracing import Trace
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest

if TYPE_CHECKING:
    from stepwell.model.values import Selector

_DYNAMIC = "a pipeline marked @sw.pipeline(dynamic=True), whose body gets the values"


def _is_unpacking() -> bool:
    from dis import opname

    caller = sys._getframe(2)
    return opname[caller.f_code.co_code[caller.f_lasti]].startswith("UNPACK")


class Reference:
    """The result of a step call in a pipeline's body. Pass it to other steps, or return it."""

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
        self._label = label
        self._annotation = annotation
        self._path = path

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
    """The results of `step.map(...)`, in item order."""

    def pairs(self) -> Reference:
        """`(item, result)` for each item that gave a result."""
        return self._select(("view", "pairs"), None)

    @property
    def failed(self) -> Reference:
        """The items that failed."""
        return self._select(("view", "failed"), None)
