"""Arrays, tensors and tables in memory: which are views of each other, and which are trained."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from stepwell.libraries import traits_of
from stepwell.libraries.interface import Buffer, Extent

# Beyond this, views count as overlapping if their bounds do.
_MOST_EXACT_TESTS = 10_000
_NO_BUFFER = Buffer()


class MemoryView(NamedTuple):
    """An array or a tensor, with the bounds of the memory that its elements lie in."""

    start: int
    end: int
    value: Any
    extent: Extent


def is_buffer(kind: type) -> bool:
    return traits_of(kind).buffer is not None


def buffer_of(value: object) -> Buffer:
    """Return what looks at this value's memory. For any other value, it finds none."""
    return traits_of(type(value)).buffer or _NO_BUFFER


def trainable(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if buffer_of(each).is_trainable(each)]


def has_gradient(value: object) -> bool:
    return buffer_of(value).has_gradient(value)


def is_optimizer_of(objects: Iterable[object], shared: Sequence[object]) -> bool:
    """Tell whether the objects have an optimizer among them, and share only its parameters."""
    if not all(buffer_of(each).is_trainable(each) for each in shared):
        return False
    return any(traits_of(kind).is_optimizer for kind in set(map(type, objects)))


@contextmanager
def gradients_of(tensors: Iterable[Any]) -> Iterator[set[int]]:
    """Collect the ids of those that get a gradient meanwhile, even if that is cleared again."""
    reached: set[int] = set()
    with ExitStack() as hooks:
        for tensor in tensors:
            if remove := buffer_of(tensor).on_gradient(tensor, lambda each: reached.add(id(each))):
                hooks.callback(remove)
        yield reached


def owner_of(value: object) -> int:
    """Return a number that all the views of one piece of memory have in common, or 0."""
    return buffer_of(value).owner(value)


def _view(value: Any) -> MemoryView | None:
    extent = buffer_of(value).extent(value)
    if extent is None or 0 in value.shape:
        return None
    spans = [(n - 1) * stride for n, stride in zip(value.shape, extent.strides, strict=True)]
    start = extent.first + sum(span for span in spans if span < 0)
    end = extent.first + sum(span for span in spans if span > 0) + extent.itemsize
    return MemoryView(start, end, value, extent)


def _by_owner(values: Iterable[object]) -> dict[int, list[object]]:
    found: dict[int, list[object]] = defaultdict(list)
    for value in values:
        found[owner_of(value)].append(value)
    found.pop(0, None)
    return found


def _views(values: Iterable[object]) -> list[MemoryView]:
    return list(filter(None, map(_view, values)))


def _overlap(one: MemoryView, other: MemoryView) -> bool:
    if one.end <= other.start or other.end <= one.start:
        return False
    return buffer_of(one.value).overlaps(one.value, other.value)


def overlapping(values: Iterable[object], others: Iterable[object]) -> Iterator[object]:
    """Yield those of the values that have an element in common with one of the others."""
    theirs = _by_owner(others)
    for owner, own in _by_owner(values).items() if theirs else ():
        if owner not in theirs:
            continue
        views, rivals = _views(own), _views(theirs[owner])
        if len(views) * len(rivals) <= _MOST_EXACT_TESTS:
            yield from (v.value for v in views if any(_overlap(v, rival) for rival in rivals))
        else:
            start, end = min(each.start for each in rivals), max(each.end for each in rivals)
            yield from (view.value for view in views if start < view.end and view.start < end)


def view_groups(values: Sequence[object]) -> list[list[MemoryView]]:
    """Group the values that lie in one stretch of memory and overlap, keeping their order."""
    position = {id(each): index for index, each in enumerate(values)}
    groups: list[list[MemoryView]] = []
    for sharing in (each for each in _by_owner(values).values() if each[1:]):
        end = 0
        for view in sorted(_views(sharing), key=lambda each: each.start):
            if view.start >= end:
                groups.append([])
            groups[-1].append(view)
            end = max(end, view.end)
    kept = (
        sorted(group, key=lambda view: position[id(view.value)])
        for group in groups
        if group[1:]
        if len(group) ** 2 > _MOST_EXACT_TESTS
        or any(_overlap(one, other) for n, one in enumerate(group) for other in group[:n])
    )
    return sorted(kept, key=lambda group: position[id(group[0].value)])


def layout(values: Sequence[Any]) -> list[object]:
    """Describe which values are views of the same memory, and how. It is empty if none are."""
    position = {id(each): index for index, each in enumerate(values)}
    return [
        [(position[id(v.value)], v.start - group[0].start, v.extent.strides) for v in group]
        for group in view_groups(values)
    ]
