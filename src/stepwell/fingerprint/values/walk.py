"""The walk over a value's graph. It uses no recursion, so that any depth will do."""

import reprlib
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

from blake3 import blake3

from stepwell.fingerprint.values.kinds import has_identity, splitter
from stepwell.fingerprint.values.names import module_of
from stepwell.fingerprint.values.parts import Attributes, Named, Parts, Refusal, Survey
from stepwell.fingerprint.values.text import SCALARS
from stepwell.model.errors import StepwellError, UnhashableError

_SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", Parts: "parts"}
_MAPPINGS: dict[type, str] = {dict: "dict", Attributes: "attributes"}
# From this length on, it pays to ask whether all the children are scalars.
_BULK = 16
_MAX_REACH = 3
_MAX_PLACE_STEPS = 12
_HINT = "Keep only data in the value, and create such objects in the step that uses them."

# A node's digest (in a list, which no scalar can be mistaken for) or its number (in a tuple).
_Token = list[bytes] | tuple[int]
# Each object is held, since a temporary one's id could otherwise be used again.
_Memo = MutableMapping[int, tuple[object, _Token]]


class _Node:
    """An object under way. Its children are replaced by their tokens one after another."""

    __slots__ = ("children", "mutable", "number", "position", "value")

    def __init__(self, value: object, children: list[Any], mutable: bool, number: int) -> None:
        self.value = value
        self.children = children
        self.mutable = mutable
        self.number = number
        self.position = 0


class Walk:
    """Digests each node from its children.

    Meeting a mutable object again counts by the number of its first visit: a step that changes
    `[row, row]` can tell it from `[row, row.copy()]`, and cycles end the same way. Meeting an
    immutable one again counts just as an equal one would.
    """

    def __init__(self, survey: Survey, substitute: Callable[[object], str | None] | None) -> None:
        self._survey = survey
        self._substitute = substitute
        self._memo: _Memo = {}
        self._count = 0
        self._stack: list[_Node] = []
        # While a set's member is being ranked: through how many more sets to follow objects.
        self._reach: int | None = None

    def digest(self, value: object) -> bytes:
        stack, base = self._stack, len(self._stack)
        stack.append(self._enter(Parts((value,))))
        while True:
            node = stack[-1]
            if child := self._advance(node):
                stack.append(child)
                continue
            stack.pop()
            digest = self._leave(node)
            if len(stack) == base:
                return digest
            parent = stack[-1]
            parent.children[parent.position] = [digest]
            parent.position += 1

    def digest_aside(self, value: object) -> bytes:
        """A digest that knows the objects met so far, and leaves no trace in the numbering."""
        before = self._memo, self._count
        self._memo = ChainMap({}, self._memo)
        digest = self.digest(value)
        self._memo, self._count = before
        return digest

    def _advance(self, node: _Node) -> _Node | None:
        """Enter the next child that has to be walked, if there is one."""
        children, memo = node.children, self._memo
        for position in range(node.position, len(children)):
            child = children[position]
            if type(child) in SCALARS:
                continue
            known = memo.get(id(child))
            if known is None:
                node.position = position
                return self._enter(child)
            children[position] = token = known[1]
            self._count += type(token) is tuple
        return None

    def _enter(self, value: Any) -> _Node:
        kind = type(value)
        number = self._count
        self._count += 1
        self._memo[id(value)] = value, (number,)
        if kind in _SEQUENCES:
            children, mutable = [_SEQUENCES[kind], *value], kind is list
        elif kind in _MAPPINGS:
            children, mutable = [_MAPPINGS[kind], *value, *value.values()], kind is dict
        elif kind is set or kind is frozenset:
            children, mutable = [kind.__name__, *self._in_order(value)], kind is set
        elif self._substitute and (stand_in := self._substitute(value)) is not None:
            children, mutable = ["substitute", stand_in], False
        else:
            parts = self._split(value)
            children, mutable = ["object", *parts], has_identity(kind) and type(parts) is not Named
        node = _Node(value, children, mutable, number)
        if len(children) > _BULK and SCALARS.issuperset(map(type, children)):
            node.position = len(children)
        return node

    def _leave(self, node: _Node) -> bytes:
        digest = blake3(self._survey.text.encode(node.children)).digest()
        if not node.mutable and self._count == node.number + 1:  # nothing mutable inside either
            self._count = node.number
            self._memo[id(node.value)] = node.value, [digest]
        return digest

    def _split(self, value: object) -> tuple[object, ...]:
        try:
            return splitter(type(value))(value, self._survey)
        except Refusal as refusal:
            raise self._error(value, refusal.cause, refusal.hint) from None
        except (StepwellError, MemoryError):
            raise
        except Exception as error:  # any class's own code may run here
            raise self._error(value, f"{type(error).__name__}: {error}") from error

    def _in_order(self, members: set[Any] | frozenset[Any]) -> Sequence[object]:
        """A set's members, in an order that depends only on their content."""
        kinds = set(map(type, members))
        if kinds == {int} or (kinds == {str} and not self._survey.text.holds_root(members)):
            return sorted(members)
        if self._reach == 0:
            return sorted((item for item in members if type(item) in SCALARS), key=self._rank)
        if self._reach is not None:
            return sorted(members, key=partial(self._rank, reach=self._reach - 1))
        # Ranking by the sets within sets takes exponential time, so it is done only to break ties.
        # A tie that remains may cost a run but no more, since every member counts in the end.
        for reach in range(_MAX_REACH + 1):
            ranks = {id(member): self._rank(member, reach) for member in members}
            if len(set(ranks.values())) == len(members):
                break
        return sorted(members, key=lambda member: ranks[id(member)])

    def _rank(self, member: object, reach: int = 0) -> bytes:
        """A trial digest, which leaves no trace in the numbering."""
        if type(member) in SCALARS:
            return self._survey.text.encode([member])
        before, self._reach = self._reach, reach
        digest = self.digest_aside(member)
        self._reach = before
        return digest

    def _error(self, value: object, cause: str, hint: str = "") -> UnhashableError:
        steps = [step for node in self._stack if (step := _step_into(node))]
        if len(steps) > _MAX_PLACE_STEPS:
            steps[_MAX_PLACE_STEPS // 2 : -_MAX_PLACE_STEPS // 2] = ["..."]
        kind = type(value)
        name = f"{module_of(kind)}.{kind.__qualname__}".removeprefix("builtins.")
        return UnhashableError(
            f"value{''.join(steps)} ({name}) can't be hashed: {cause}", hint or _HINT
        )


def _step_into(node: _Node) -> str:
    """How the child that is under way would be reached in Python."""
    value: Any = node.value
    position = node.position - 1
    if type(value) in (list, tuple):
        return f"[{position}]"
    if type(value) not in _MAPPINGS or position < len(value):
        return ""
    key = list(value)[position - len(value)]
    if type(value) is Attributes:
        return f".{key}"
    return f"[{reprlib.repr(key)}]" if type(key) in SCALARS else "[...]"
