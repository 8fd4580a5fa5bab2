"""Gives a fresh interpreter the driver's values where importing again has made other ones.

A time stamp, a temporary folder, the order of a set and an unseeded model are made once in a
script, and all of its steps see the same.
"""

import os
import pickle
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell.fingerprint.state import objects as o
from stepwell.fingerprint.state.objects import SCALARS, Edit, Mark, Sort
from stepwell.fingerprint.state.pickling import Reader, Writer
from stepwell.fingerprint.state.snapshots import (
    Finder,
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


def dump(reached: Snapshot, only: Snapshot | None, carried: set[int], root: str) -> bytes:
    """With `only`, it leaves out all leaves, and the holders that aren't among those."""
    leaves: dict[int, _Leaf] = {}
    budget = _MOST_BYTES
    for leaf in () if only else sorted(reached.leaves, key=size_of):
        if id(leaf) not in carried and size_of(leaf) <= budget and (digest := digest_of_leaf(leaf)):
            data = pickled_leaf(leaf)
            if 0 < len(data) <= budget and b"__main__" not in data:
                leaves[id(leaf)], budget = _Leaf(digest, data), budget - len(data)
    found = []
    for holder, content in reached.entries():
        path = reached.path_of(holder)
        if path is None or path[0] == "__main__":  # a script's globals go with its functions
            continue
        if only and not only.covers(holder):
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
        members = [*value, *value.values()] if isinstance(value, dict) else value
        return SCALARS.issuperset(map(type, members))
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
            if is_whole and type(own) is type(entries):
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
