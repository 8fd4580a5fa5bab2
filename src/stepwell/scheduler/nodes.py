"""This is the state of one node, with the rules for its status, its batches and its retries."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from typing import Literal

from stepwell.model.records import StepStatus
from stepwell.scheduler.messages import TaskEnding, Work

Phase = Literal["waiting", "preparing", "working", "ended"]

_TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    "waiting": ("preparing", "ended"),
    # A dynamic pipeline waits again, for the nodes that it made.
    "preparing": ("working", "waiting", "ended"),
    "working": ("waiting", "ended"),
    "ended": (),
}

_FIRST_DELAY = 0.25
_MAX_DELAY = 60.0
_MAX_BATCH = 1000
_FORK_SECONDS = 0.5
_LEAST_SECONDS = 0.005  # Splitting less among the cores takes longer than doing it.
# A job takes seconds or minutes to start, so it should have at least this much to do.
_LEAST_JOB_SECONDS = 10
_MOST_JOB_SECONDS = 300
_PROBE_JOBS = 2
# If no item has ended after this long, the items aren't short, and each may have its own job.
PROBE_SECONDS = 5.0


def inherited_status(upstream: Iterable[StepStatus]) -> StepStatus | None:
    """Say how a node ends without running, if the statuses of its inputs keep it from running."""
    statuses = set(upstream)
    if statuses & {"failed", "blocked", "cancelled"}:
        return "blocked"
    return "skipped" if "skipped" in statuses else None


def final_status(work: Work, endings: Counter[TaskEnding]) -> StepStatus:
    """Say how a node ends, given the endings of all its tasks."""
    total = endings.total()
    if endings["failed"] > (work.options.failures_allowed(total) if work.is_map else 0):
        return "failed"
    if endings["skipped"] and not work.is_map:
        return "skipped"
    return "reused" if total and endings["reused"] == total else "ran"


def retry_delay(failed_attempts: int) -> float:
    """Give the seconds that a task waits before its next attempt."""
    return min(_FIRST_DELAY * 2.0 ** min(failed_attempts - 1, 16), _MAX_DELAY)


class BatchSizer:
    """It chooses how many of a node's tasks go into one batch, to spread the cost of starting.

    It begins with single tasks, and lets batches grow as the measured times allow.
    """

    def __init__(self, as_jobs: bool) -> None:
        self.as_jobs = as_jobs
        self._mean_seconds: float | None = None
        self._ceiling = _MAX_BATCH if as_jobs else 1
        # The next `_singles` batches get one task each. `_patience` is that number's last start.
        self._singles = self._patience = 0
        self.probing = as_jobs  # Only a few jobs start until the time of an item is known.

    def task_took(self, seconds: float) -> None:
        mean = self._mean_seconds
        self._mean_seconds = seconds if mean is None else 0.9 * mean + 0.1 * seconds
        self.probing = False

    def batch_ended(self, done: int, given: int) -> None:
        if self.as_jobs:
            return
        if done == given:
            self._singles = max(0, self._singles - 1)
            self._ceiling = min(max(self._ceiling, 16 * done), _MAX_BATCH)
            return
        # It was cut short by a task that left its process unfit to share. Sharing has a cost
        # of its own, so after repeated first-task cuts it is tried ever more rarely.
        self._ceiling = max(2 * done, 1)
        self._patience = min(2 * self._patience + 1, _MAX_BATCH) if done <= 1 else 0
        self._singles = self._patience

    def lanes(self, allowed: int) -> int:
        """Give the number of batches that may run at once for now."""
        return min(allowed, _PROBE_JOBS) if self.probing else allowed

    def size(self, waiting: int, lanes: int) -> int:
        """Give the number of tasks for the next batch."""
        if self._mean_seconds is None or self._singles:
            return 1
        mean, share = max(self._mean_seconds, 1e-6), math.ceil(waiting / lanes)
        if self.as_jobs:
            wanted = max(int(_LEAST_JOB_SECONDS / mean), min(share, int(_MOST_JOB_SECONDS / mean)))
        else:
            wanted = min(max(share, int(_LEAST_SECONDS / mean)), int(_FORK_SECONDS / mean))
        return max(1, min(wanted, self._ceiling, waiting))


class NodeState:
    """It says how far one node has come. The scheduler and its dispatcher share it."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.phase: Phase = "waiting"
        self.status: StepStatus = "waiting"
        self.needs = list(work.needs)  # Their statuses decide whether the node runs.
        self.awaited: set[str] = set()  # These nodes have yet to end before it starts.
        self.dependents: list[NodeState] = []
        self.queue: deque[int] = deque()  # These tasks wait for a batch.
        self.open_tasks = 0  # These are queued, running or waiting for a retry.
        self.failed_attempts: Counter[int] = Counter()
        self.endings: Counter[TaskEnding] = Counter()
        self.batches = 0  # So many are running.
        self.has_run = False
        self.sizer = BatchSizer(as_jobs=False)

    def enter(self, phase: Phase) -> None:
        assert phase in _TRANSITIONS[self.phase], f"{self.work.id}: {self.phase} -> {phase}"
        self.phase = phase
