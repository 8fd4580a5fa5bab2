"""Finds what a lazy function has put into globals, attributes and dicts, and takes it out again."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

_MISSING = object()


class Fill(NamedTuple):
    """This is one name of a module, a class or an object, or one key of a dict, that was set."""

    holder: Any
    key: Any
    old: object
    new: object

    def undo(self) -> None:
        self._replace_value(self.new, self.old)

    def redo(self) -> None:
        self._replace_value(self.old, self.new)

    def _replace_value(self, expected: object, value: object) -> None:
        """Leave a value alone that somebody else has put there."""
        if _entries(self.holder).get(self.key, _MISSING) is not expected:
            return
        if isinstance(self.holder, type):
            args = (self.holder, self.key)
            type.__delattr__(*args) if value is _MISSING else type.__setattr__(*args, value)
        elif value is _MISSING:
            del _entries(self.holder)[self.key]
        else:
            _entries(self.holder)[self.key] = value


class FillSearch:
    """This compares some holders, and the dicts under their `gaps`, with how they were."""

    def __init__(self, holders: Collection[object], gaps: Iterable[str]) -> None:
        held = (vars(each).get(name) for name in set(gaps) for each in holders)
        tables = (each for each in held if type(each) is dict)
        self._before: list[tuple[object, Mapping[Any, object]]] = [
            (each, dict(_entries(each))) for each in (*holders, *tables)
        ]

    def fills(self) -> list[Fill]:
        return [
            Fill(holder, key, before.get(key, _MISSING), value)
            for holder, before in self._before
            for key, value in _entries(holder).items()
            if value is not before.get(key, _MISSING) and key != "__warningregistry__"
        ]


def _entries(holder: object) -> Any:
    return holder if type(holder) is dict else vars(holder)
