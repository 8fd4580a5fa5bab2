"""Gives a fresh interpreter the driver's values where importing again has made other ones.

A time stamp, a temporary folder, the order of a set and an unseeded model are made once in a
script, and all of its steps see the same.
"""

import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell.fingerprint.code.facts import digest_of
from stepwell.fingerprint.state import objects as o
from stepwell.fingerprint.state.objects import SCALARS, Edit, Mark, Sort
from stepwell.fingerprint.state.pickling import Reader, Writer
from stepwell.fingerprint.state.snapshots import (
    Finder,
    Path,
    Snapshot,
    digest_of_leaf,
    pickled_leaf,
    size_of,
)

# Of leaves, for one step. A larger one that differs only keeps the step's result from being stored.
_MOST_BYTES = 32 << 20
_FIRST_OPENED = 3  # the descriptors below are the standard streams


class _Leaf(NamedTuple):
    digest: str
    data: bytes


class _Order(NamedTuple):
    """Tells a process that has the same members how to arrange them, and gives none away."""

    digest: str  # of the members, sorted
    ranks: list[int]


def _order_of(holder: object, content: o.Content) -> _Order | None:
    """A list or a dict that was made from a set of strings has another order in each process."""
    members = _members(content)
    if not isinstance(holder, list | dict) or len(content) < 2 or not _is_plain(content):
        return None
    if str not in map(type, members):
        return None
    texts = sorted(map(ascii, members))
    ranks = {text: rank for rank, text in enumerate(texts)}
    return _Order(digest_of(texts), [ranks[ascii(each)] for each in members])


def _members(content: o.Content) -> list[Any]:
    return [*content, *content.values()] if isinstance(content, dict) else content


def _arranged(content: o.Content, order: _Order) -> o.Content:
    members = sorted(_members(content), key=ascii) if _is_plain(content) else []
    if digest_of(list(map(ascii, members))) != order.digest:
        return content
    members, size = [members[rank] for rank in order.ranks], len(content)
    is_dict = isinstance(content, dict)
    return dict(zip(members[:size], members[size:], strict=True)) if is_dict else members


def dump(
    reached: Snapshot,
    known: Sequence[Snapshot],
    only: Snapshot | None,
    carried: set[int],
    root: str,
) -> bytes:
    """With `only`, it leaves out all leaves, and gives other holders than those just an order."""
    leaves: dict[int, _Leaf] = {}
    budget = _MOST_BYTES
    for leaf in () if only else sorted(reached.leaves, key=size_of):
        if id(leaf) not in carried and size_of(leaf) <= budget and (digest := digest_of_leaf(leaf)):
            data = pickled_leaf(leaf)
            if 0 < len(data) <= budget and b"__main__" not in data:
                leaves[id(leaf)], budget = _Leaf(digest, data), budget - len(data)
    found: list[tuple[Path, object, bool]] = []
    for holder, content in reached.entries():
        path = reached.path_of(holder)
        # A script's own objects go with its functions, and those that it has imported don't.
        if path is None or (path[0] == "__main__" and not any(e.covers(holder) for e in known)):
            continue
        if only and not only.covers(holder):
            if order := _order_of(holder, content):
                found.append((path, order, True))
            continue
        # A library's own strings and numbers may be addresses or handles.
        is_foreign = reached.places[id(holder)].is_foreign
        if not (is_foreign or o.is_namespace(holder)) and _is_plain(content):
            found.append((path, content, True))
            continue
        entries = {
            key: leaves.get(id(value), value)
            for key, _, value in o.labelled(content)
            if type(key) in SCALARS and not isinstance(holder, set)
            if id(value) in leaves or (not is_foreign and _is_plain(value, nested=True))
        }
        found += [(path, entries, False)] * bool(entries)
    return Writer(root, [], ()).trial(found) if only else pickle.dumps(found)


def _is_plain(value: Any, *, nested: bool = False) -> bool:
    """Whether a content, or with `nested` a value in one, is data that never changes."""
    if not nested:
        return SCALARS.issuperset(map(type, _members(value)))
    if type(value) in (tuple, frozenset):
        return all(_is_plain(each, nested=True) for each in value)
    return type(value) in SCALARS or o.sort_of(value) is Sort.CONSTANT


def apply(data: bytes, root: str) -> None:
    finder = Finder()
    edits: list[Edit] = []
    made: dict[int, object] = {}
    for path, entries, is_whole in Reader(data, root).load():
        with suppress(LookupError, ImportError):  # then the step's result isn't stored
            holder = finder.find(path)
            own = o.content_of(holder)
            pairs = own if isinstance(own, dict) else dict(enumerate(own))
            if type(entries) is _Order:
                edits += o.edits_between(holder, own, _arranged(own, entries))
            elif is_whole and type(own) is type(entries):
                found = o.edits_between(holder, own, entries)
                edits += (each for each in found if not _is_descriptor(pairs.get(each.key)))
            elif not is_whole:
                for key in entries.keys() & pairs.keys():
                    if (value := _other(pairs[key], entries[key], made)) is not Mark.ABSENT:
                        edits.append(Edit(holder, key, value))
    o.apply_edits(edits)


def _other(own: object, wanted: object, made: dict[int, object]) -> object:
    """Return the driver's value, or ABSENT if this process should keep its own."""
    if type(wanted) is _Leaf:
        if id(wanted) not in made:
            is_same = digest_of_leaf(own) == wanted.digest
            made[id(wanted)] = Mark.ABSENT if is_same else pickle.loads(wanted.data)
        return made[id(wanted)]
    is_same = type(own) is type(wanted) and _is_plain(own, nested=True) and own == wanted
    return Mark.ABSENT if is_same or _is_descriptor(own) else wanted


def _is_descriptor(value: object) -> bool:
    """Whether it is the number of a file that this process has open."""
    if type(value) is not int or value < _FIRST_OPENED:
        return False
    try:
        os.fstat(value)
    except (OSError, OverflowError):
        return False
    return True
