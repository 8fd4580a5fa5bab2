"""Follows the state of the process through a pipeline's body, from call to call."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stepwell.fingerprint.state import process
from stepwell.fingerprint.state.objects import Sort, sort_of
from stepwell.fingerprint.state.process import Settings
from stepwell.fingerprint.state.reach import Reach
from stepwell.fingerprint.state.snapshots import SMALL_BYTES, Snapshot, digest_of_leaf, size_of

# Once this much has been hashed again, a body's large leaves are only looked at when it ends.
_MOST_BYTES_HASHED_AGAIN = 256 << 20


class Moment(NamedTuple):
    """The state at one or more calls."""

    snapshot: Snapshot
    settings: Settings
    imports: int  # how many project imports had happened


class Recorder:
    """It watches only what the body's own code may touch, which for most bodies is nothing."""

    def __init__(
        self, body: object, arguments: Iterable[object], count_imports: Callable[[], int]
    ) -> None:
        self._reach = Reach([body, *(each for each in arguments if sort_of(each) is Sort.HOLDER)])
        self._reach.add_aliases()
        self._count_imports = count_imports
        self._budget = _MOST_BYTES_HASHED_AGAIN
        self._large: dict[int, tuple[object, str]] = {}  # the latest digest of each large leaf
        self._now: dict[int, str] = {}
        self._is_thorough, self._is_closed = True, False
        self.moments: list[Moment] = []
        self._reach.first.hash_leaves(self._digest)
        self.start = Moment(self._reach.first, self.settings(), count_imports())

    @property
    def names(self) -> set[str]:
        return self._reach.names

    def settings(self) -> Settings:
        return process.read_settings(self._reach)

    def at_call(self, function: object) -> int:
        """Return the number of the present moment, which is a new one if anything has changed."""
        self._now.clear()
        self._is_thorough = self._is_closed or not self.moments
        last = self.moments[-1] if self.moments else self.start
        snapshot, settings, imports = last.snapshot, self.settings(), self._count_imports()
        # A step that the body has defined shares variables with the body.
        is_local = getattr(function, "__code__", None) in self._reach.codes
        is_local = is_local and bool(getattr(function, "__closure__", None))
        if (
            imports != last.imports
            or (is_local and not snapshot.covers(function))
            or not snapshot.has_same_entries()
            or snapshot.changed_leaves(self._digest)
        ):
            snapshot = self._reach.snapshot(*[function] * is_local)
            snapshot.hash_leaves(self._digest, last.snapshot)
        is_same = snapshot is last.snapshot and not process.changes_between(last.settings, settings)
        if not (is_same and self.moments):
            self.moments.append(Moment(snapshot, settings, imports))
        return len(self.moments) - 1

    def close(self) -> None:
        """From now on, `changed_leaves` compares with the state at the body's end."""
        self._now.clear()
        self._is_thorough = self._is_closed = True

    def changed_leaves(self, snapshot: Snapshot) -> list[Any]:
        return snapshot.changed_leaves(self._digest)

    def _digest(self, leaf: object) -> str:
        if (key := id(leaf)) not in self._now:
            size = size_of(leaf)
            if size > SMALL_BYTES and key in self._large and not self._is_thorough:
                if size > self._budget:
                    return self._large[key][1]
                self._budget -= size
            self._now[key] = digest_of_leaf(leaf)
            if size > SMALL_BYTES:
                self._large[key] = leaf, self._now[key]
        return self._now[key]
