"""Keeps a thread that is stopped again and again on one core with the tracer, for a moment.

Left alone, the two take turns on two cores, and waking an idle core costs more than all the rest
of a stop. They part before any call that would show the thread's cores, or pass them on.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

REVEALING = frozenset(
    {"clone", "clone3", "fork", "vfork", "sched_getaffinity", "sched_setaffinity"}
)

_BURST_STOPS = 8
_BURST_SECONDS = 0.008
_LEASE_SECONDS = 0.03  # then the kernel may spread the load again
_PROCESSOR_FIELD = 36  # of /proc/PID/stat, after the name


class Pairing:
    """`part_after` has `part` called in so many seconds, or gives False if it can't."""

    def __init__(self, part_after: Callable[[float], bool]) -> None:
        self._part_after = part_after
        self._tid = 0
        self._stops = 0
        self._since = 0.0
        self._core: set[int] = set()
        self._cores_before: dict[int, set[int]] = {}

    def stopped(self, tid: int) -> None:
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
        """Also from a signal's handler."""
        self._stops = 0
        for tid, cores in list(self._cores_before.items()):
            with suppress(OSError):  # it has ended
                if os.sched_getaffinity(tid) == self._core:  # or somebody else has moved it since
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
