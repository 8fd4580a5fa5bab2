"""This module makes a burst of watched calls cheaper, by keeping them on the tracer's core.

At each watched call the step's thread sleeps while the tracer works, and then the tracer sleeps.
The kernel puts the two on different cores, so each call wakes an idle core twice. On an idle
machine that is about two thirds of the call's cost, and on a busy one pairing makes no difference.

It is only an optimization, and changes no event. The step must never notice it, as a thread pool
that is sized by a single core would be slow. So the two part after a moment, and before any call
that would show the thread's cores.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

# These calls would show the thread's cores, or pass them on to a child.
REVEALING = frozenset(
    {"clone", "clone3", "fork", "vfork", "sched_getaffinity", "sched_setaffinity"}
)

# A burst is so many stops of one thread within so many seconds.
_BURST_STOPS = 8
_BURST_SECONDS = 0.008
_LEASE_SECONDS = 0.03  # After this long, the kernel may spread the load again.
_PROCESSOR_FIELD = 36  # This field of /proc/PID/stat, counted after the name, is the core.


class CorePairing:
    """This pins the tracer and a thread that it keeps stopping to one core, for a moment."""

    def __init__(self, part_after: Callable[[float], bool]) -> None:
        """`part_after` has `part` called in so many seconds, or returns False if it can't."""
        self._part_after = part_after
        self._tid = 0  # This thread made the latest stop.
        self._stops = 0  # It has made so many in a row.
        self._since = 0.0
        self._core: set[int] = set()
        self._cores_before: dict[int, set[int]] = {}  # It is empty unless the two are paired.

    def stopped(self, tid: int) -> None:
        """Count a stop, and pair with the thread if it is part of a burst."""
        if tid != self._tid:
            self.part()
            self._tid = tid
        self._stops += 1
        if not self._cores_before and self._stops % _BURST_STOPS == 1:
            since, self._since = self._since, time.monotonic()
            if self._stops > 1 and self._since - since < _BURST_SECONDS:
                with suppress(OSError, IndexError, ValueError):
                    self._pair(tid)

    def part(self) -> None:
        """Give both their cores back. A signal's handler may call this too."""
        self._stops = 0
        for tid, cores in list(self._cores_before.items()):
            with suppress(OSError):  # It has ended.
                # If somebody else has moved it since, their choice stays.
                if os.sched_getaffinity(tid) == self._core:
                    os.sched_setaffinity(tid, cores)
            self._cores_before.pop(tid, None)

    def _pair(self, tid: int) -> None:
        with open(f"/proc/{tid}/stat", "rb", buffering=0) as file:
            self._core = {int(file.readall().rpartition(b")")[2].split()[_PROCESSOR_FIELD])}
        before = {each: os.sched_getaffinity(each) for each in (0, tid)}
        if all(self._core <= cores for cores in before.values()):
            try:
                for each in before:
                    os.sched_setaffinity(each, self._core)
            finally:
                self._cores_before = before
                if not self._part_after(_LEASE_SECONDS):
                    self.part()
