"""Which lists, tuples and dicts are stored part by part.

Each part then keeps an open format and a digest of its own, and `train, test = split(...)` loads
nothing. But parts come back as separate copies, so those that share an object stay together.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

MAX_PARTS = 64
_MAX_DEPTH = 3
SCALARS = (str, bytes, int, float, bool, type(None))

IsExternal = Callable[[object], bool]


def members(value: Any) -> Iterable[object]:
    return value.values() if type(value) is dict else value


def can_split(value: Any, depth: int, is_external: IsExternal, *, wiring: bool) -> bool:
    """With `wiring`, size is no bar to a container that holds files or results of steps."""
    if not _is_container(value, depth):
        return False
    if len(value) > MAX_PARTS and not (wiring and _holds_external(value, depth, is_external)):
        return False
    return not linked_groups(list(members(value)), is_external)


def linked_groups(values: Sequence[object], is_external: IsExternal) -> list[list[int]]:
    """The positions of the values that share changeable objects, directly or through others."""
    wanted = [n for n, v in enumerate(values) if type(v) not in SCALARS and not is_external(v)]
    if len(wanted) < 2:
        return []
    from stepwell.fingerprint.values.buffers import view_groups
    from stepwell.fingerprint.values.holdings import Holdings

    groups = {position: [position] for position in wanted}

    def join(one: int, other: int) -> None:
        small, large = sorted((groups[one], groups[other]), key=len)
        if small is not large:
            large += small
            groups.update(dict.fromkeys(small, large))

    holders: dict[int, int] = {}  # by an object's id, a value that holds it
    held = [Holdings(values[position]) for position in wanted]
    for position, each in zip(wanted, held, strict=True):
        for other in {holders[key] for key in holders.keys() & each.objects.keys()}:
            join(position, other)
        holders.update(dict.fromkeys(each.objects, position))
    buffers = {id(buffer): buffer for each in held for buffer in each.buffers}
    for first, *views in view_groups(list(buffers.values())):
        for view in views:
            join(holders[id(first.value)], holders[id(view.value)])
    return sorted({id(group): sorted(group) for group in groups.values() if group[1:]}.values())


def _is_container(value: Any, depth: int) -> bool:
    if type(value) is dict:
        return depth < _MAX_DEPTH and all(type(key) is str and key.isprintable() for key in value)
    return depth < _MAX_DEPTH and type(value) in (list, tuple)


def _holds_external(value: object, depth: int, is_external: IsExternal) -> bool:
    if not _is_container(value, depth):
        return type(value) not in SCALARS and is_external(value)
    return any(_holds_external(each, depth + 1, is_external) for each in members(value))
