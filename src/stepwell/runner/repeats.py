"""Keeping equal calls apart, so that five trials are five results and are reused as the same five.

A call's key has its count among the equal calls that are written alike, and among the equal items
of its map. Calls that only turn out to be equal reach the driver in any order. The first takes
the plain key, and each other takes one with its step's id, which it finds again in later runs.
"""

from collections import Counter
from collections.abc import Sequence

from stepwell.reuse.tasks import Keys, Task
from stepwell.store.store import Store


class Repeats:
    """The keys that the steps of one run have taken."""

    def __init__(self, store: Store, keys: Keys) -> None:
        self._store = store
        self._keys = keys
        self._owners: dict[str, str] = {}  # by key, the node that has taken it

    def tell_apart(self, tasks: Sequence[Task], has_rivals: bool) -> None:
        """For the tasks of one step. `has_rivals` says that other steps call its function."""
        if not tasks:
            return
        node, calls = tasks[0].call.node.id, tasks[0].call.node.sharing.repeat
        counts: Counter[str] = Counter()
        numbers = []
        for task in tasks:
            numbers.append(items := counts[task.key])
            counts[task.key] += 1
            if calls or items:
                self._keys.repeat(task, f"{calls}.{items}")
        if not has_rivals:
            return
        repeats = [f"{node} {number}" for number in numbers]
        keys = [self._keys.key(t, repeat=repeat) for t, repeat in zip(tasks, repeats, strict=True)]
        stored = [None] * len(keys) if self._store.is_new else self._store.results.newest(keys)
        for task, repeat, found in zip(tasks, repeats, stored, strict=True):
            if found or self._owners.setdefault(task.key, node) != node:
                self._keys.repeat(task, repeat)
