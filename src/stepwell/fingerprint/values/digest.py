"""A digest of any value, which is the same in every process and differs if a step could tell."""

import reprlib
from collections import ChainMap
from collections.abc import Callable, Collection, MutableMapping, Sequence
from functools import partial
from typing import Any

from blake3 import blake3
from msgspec import Struct

from stepwell.fingerprint.values.names import SCALARS, module_of
from stepwell.fingerprint.values.splitters import Singleton, Survey, has_identity, splitter
from stepwell.libraries.interface import Attributes, Parts, Refusal
from stepwell.model.errors import StepwellError, UnhashableError

_SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", Parts: "parts"}
_MAPPINGS: dict[type, str] = {dict: "dict", Attributes: "attributes"}
# From this length on, it pays to ask whether all the children are scalars.
_BULK = 16
_MAX_REACH = 3
_MAX_PLACE_STEPS = 12
_HINT = "Keep only data in the value, and create such objects in the step that uses them."

# This is an object's digest in a list, which no scalar can be mistaken for, or its number.
_Token = list[bytes] | tuple[int]
# Each object is held, since a temporary one's id could otherwise be used again.
_Memo = MutableMapping[int, tuple[object, _Token]]


class ValueDigest(Struct, frozen=True):
    """The digest of a value, with what else the value turned out to depend on or contain."""

    digest: str
    # The value holds these classes and functions, apart from Python's and Stepwell's. The digest
    # has only the names of those that can be imported, so the caller has to count their code.
    definitions: tuple[object, ...]
    modules: frozenset[str]  # These packages have a part in it.
    contains_root: bool
    contains_secret: bool


def digest_value(
    value: object,
    *,
    root: str,
    substitute: Callable[[object], str | None] | None = None,
    secrets: Collection[str] = (),
    stored: bool = False,
) -> ValueDigest:
    """Digest a value whole, or raise UnhashableError.

    Paths count relative to `root`. `substitute` is asked about everything but builtin scalars and
    containers, and may give a text to stand in for it. `stored` says that steps will only ever get
    an unpickled copy, so that state which pickling leaves behind doesn't count.
    """
    survey = Survey(root, secrets, stored)
    digest = _DigestWalk(survey, substitute).digest(value)
    return ValueDigest(
        digest=digest.hex(),
        definitions=tuple(survey.definitions.values()),
        modules=frozenset(survey.modules),
        contains_root=survey.contains_root,
        contains_secret=survey.contains_secret,
    )


def digest_links(
    members: Sequence[object], common: int, *, root: str, substitute: Callable[[object], str | None]
) -> list[str]:
    """Digest, for each member, which objects it shares with the first `common` members."""
    walk = _DigestWalk(Survey(root, (), True), substitute)
    digests = [*map(walk.digest, members[:common]), *map(walk.digest_aside, members[common:])]
    return [digest.hex() for digest in digests]


def digest_or_empty(value: object, *, stored: bool = False) -> str:
    """Digest a value for comparing it within one process. It is empty for what is no data."""
    try:
        return digest_value(value, root="", stored=stored).digest
    except UnhashableError:
        return ""


class _Pending(Struct):
    """An object that is being digested. Its children are replaced by their tokens in turn."""

    value: object
    children: list[Any]
    mutable: bool
    number: int  # Meeting it again counts by this number.
    position: int = 0  # The children before this one are done.


class _DigestWalk:
    """Digests each object from its children. It uses no recursion, so that any depth will do.

    Meeting a mutable object again counts by the number of its first visit: a step that changes
    `[row, row]` can tell it from `[row, row.copy()]`, and cycles end the same way. Meeting an
    immutable one again counts just as an equal one would.
    """

    def __init__(self, survey: Survey, substitute: Callable[[object], str | None] | None) -> None:
        self._survey = survey
        self._substitute = substitute
        self._memo: _Memo = {}
        self._count = 0
        self._stack: list[_Pending] = []
        # While a set's member is being ranked, the walk goes through so many more sets.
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
        """Digest a value in view of the objects met so far, and leave the numbering as it was."""
        before = self._memo, self._count
        self._memo = ChainMap({}, self._memo)
        digest = self.digest(value)
        self._memo, self._count = before
        return digest

    def _advance(self, node: _Pending) -> _Pending | None:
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

    def _enter(self, value: Any) -> _Pending:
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
            children = ["object", *parts]
            mutable = has_identity(kind) and type(parts) is not Singleton
        node = _Pending(value, children, mutable, number)
        if len(children) > _BULK and SCALARS.issuperset(map(type, children)):
            node.position = len(children)
        return node

    def _leave(self, node: _Pending) -> bytes:
        digest = blake3(self._survey.encode(node.children)).digest()
        if not node.mutable and self._count == node.number + 1:  # Nothing in it is mutable.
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
        except Exception as error:  # Any class's own code may run here.
            raise self._error(value, f"{type(error).__name__}: {error}") from error

    def _in_order(self, members: set[Any] | frozenset[Any]) -> Sequence[object]:
        """Put a set's members in an order that depends only on their content."""
        kinds = set(map(type, members))
        if kinds == {int} or (kinds == {str} and not self._survey.holds_root(members)):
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
        """Return a trial digest, which leaves the numbering as it was."""
        if type(member) in SCALARS:
            return self._survey.encode([member])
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


def _step_into(node: _Pending) -> str:
    """Spell how Python would reach the child that is being digested."""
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
