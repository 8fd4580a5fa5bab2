"""Arguments that share objects, as a model and its optimizer do, are stored and loaded as one."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.values import JSON, LINKED, Value
from stepwell.store import trees
from stepwell.store.encoding.packing import Packer
from stepwell.store.encoding.splitting import SCALARS, linked_groups


def pack_linked(
    packer: Packer,
    name: str,
    fixed: Sequence[object],
    items: Sequence[object] = (),
    refused: Callable[[object, StepwellError], Value] | None = None,
) -> dict[int, Value]:
    """The values of those that are linked, by position. A map's items follow the fixed arguments.

    Items that only share objects with each other aren't linked, as no task gets two of them.
    `refused` gives the values of a group that can't be stored.
    """
    members = [*fixed, *items]
    groups = linked_groups(fixed, packer.is_external)
    if tied := _tied_items(fixed, items):
        # Each task then loads one group, which has all the items that are tied to anything.
        chosen = {position for pair in tied for position in pair}
        joined = [group for group in groups if not chosen.isdisjoint(group)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted(chosen.union(*joined)))
    values: dict[int, Value] = {}
    for number, group in enumerate(groups):
        together = tuple(members[position] for position in group)
        common = sum(position < len(fixed) for position in group)
        try:
            packed = packer.pack_together(together, common)
        except StepwellError as error:
            if refused is None or isinstance(error, UsageError):
                raise
            values.update({position: refused(members[position], error) for position in group})
        else:
            linked = (
                replace(each, link=f"{name} {number} {packed[0].digest[:8]}") for each in packed
            )
            values.update(zip(group, linked, strict=True))
    return values


def _tied_items(fixed: Sequence[object], items: Sequence[object]) -> list[tuple[int, int]]:
    """The positions of each fixed argument and each item that share an object."""
    if all(type(each) in SCALARS for each in fixed) or all(type(e) in SCALARS for e in items):
        return []
    from stepwell.fingerprint.values.holdings import Holdings

    holders = [(n, held) for n, held in enumerate(map(Holdings, fixed)) if held.objects]
    return [
        (position, len(fixed) + index)
        for index, item in enumerate(map(Holdings, items) if holders else ())
        for position, held in holders
        if item.shared_with(held)
    ]


def same_twice(value: Value, name: str) -> Value:
    """A value that a call gets in several places, each of which is to have the very same object."""
    shown = value.text if value.codec == JSON else value.shown
    summary = trees.summary(value)
    linked = Value(LINKED, own=value.digest, summary=summary, shown=shown, parts=[value], link=name)
    return trees.sealed(linked)


def numbered(value: Value, numbers: dict[str, int], root: str) -> Value:
    """Number the groups of one call, so that its key says which arguments belong together."""

    def number(part: Value) -> Value | None:
        if part.codec != LINKED:
            return None
        name = str(numbers.setdefault(part.link, len(numbers)))
        inner = numbered(part.parts[0], numbers, root)
        return trees.sealed(replace(part, name=name, parts=[inner]))

    return trees.rebuilt(value, number, root)
