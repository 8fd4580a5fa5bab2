"""The state of one node of the graph."""

from collections import Counter, deque
from typing import Literal

from stepwell.model.records import StepStatus
from stepwell.scheduler import messages as m
from stepwell.scheduler.pacing import BatchSizer

Phase = Literal["waiting", "preparing", "working", "ended"]

_TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    "waiting": ("preparing", "ended"),
    "preparing": ("working", "ended"),
    "working": ("waiting", "ended"),  # a dynamic pipeline waits again, for the nodes it made
    "ended": (),
}


class NodeState:
    def __init__(self, work: m.Work) -> None:
        self.work = work
        self.phase: Phase = "waiting"
        self.status: StepStatus = "waiting"
        self.needs = list(work.needs)
        self.awaited: set[str] = set()
        self.dependents: list[NodeState] = []
        self.queue: deque[int] = deque()
        self.unsettled = 0  # tasks that are queued, running or waiting for a retry
        self.total = 0
        self.failed_attempts: Counter[int] = Counter()
        self.outcomes: Counter[m.Outcome] = Counter()
        self.batches = 0
        self.has_run = False
        self.sizer = BatchSizer(as_jobs=False)

    def enter(self, phase: Phase) -> None:
        assert phase in _TRANSITIONS[self.phase], f"{self.work.id}: {self.phase} -> {phase}"
        self.phase = phase

    def verdict(self) -> StepStatus:
        allowed = self.work.options.failures_allowed(self.total) if self.work.is_map else 0
        if self.outcomes["failed"] > allowed:
            return "failed"
        if self.outcomes["skipped"] and not self.work.is_map:
            return "skipped"
        return "reused" if self.outcomes.keys() == {"reused"} else "ran"
