"""Decides what happens next. It knows nothing of values, stores or processes."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from stepwell.model.records import RunStatus, StepStatus
from stepwell.scheduler import messages as m
from stepwell.scheduler.pacing import BatchSizer, retry_delay

Phase = Literal["waiting", "preparing", "working", "ended"]

_TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    "waiting": ("preparing", "ended"),
    "preparing": ("working", "ended"),
    "working": ("waiting", "ended"),  # a dynamic pipeline waits again, for the nodes it made
    "ended": (),
}
_UNUSABLE = ("failed", "blocked", "cancelled")


class _Node:
    def __init__(self, work: m.Work) -> None:
        self.work = work
        self.phase: Phase = "waiting"
        self.status: StepStatus = "waiting"
        self.needs = list(work.needs)
        self.awaited: set[str] = set()
        self.dependents: list[_Node] = []
        self.queue: deque[int] = deque()
        self.unsettled = 0  # tasks that are queued, running or waiting for a retry
        self.total = 0
        self.failed_attempts: Counter[int] = Counter()
        self.outcomes: Counter[m.Outcome] = Counter()
        self.batches = 0
        self.sizer = BatchSizer()

    def enter(self, phase: Phase) -> None:
        assert phase in _TRANSITIONS[self.phase], f"{self.work.id}: {self.phase} -> {phase}"
        self.phase = phase

    def verdict(self) -> StepStatus:
        if not self.work.is_map:
            if self.outcomes["failed"]:
                return "failed"
            return "skipped" if self.outcomes["skipped"] else "ran"
        allowed = self.work.options.failures_allowed(self.total)
        return "failed" if self.outcomes["failed"] > allowed else "ran"


class _Batch:
    def __init__(self, node: _Node, tasks: Iterable[int]) -> None:
        self.node = node
        self.open = dict.fromkeys(tasks)
        self.size = len(self.open)


class Scheduler:
    def __init__(self, slots: int, target_limits: Mapping[str, int | None]) -> None:
        self._slots = slots
        self._target_limits = target_limits
        self._nodes: dict[str, _Node] = {}
        self._open = 0
        self._exits: list[_Node] = []
        self._hungry: dict[str, _Node] = {}  # nodes with queued tasks, oldest first
        self._batches: dict[int, _Batch] = {}
        self._batch_count = 0
        self._on_target: Counter[str] = Counter()
        self._retries: list[tuple[float, str, int]] = []
        self._cancelled = False
        self._failed = False
        self._settled = False
        self._stopped = False
        self._commands: list[m.Command] = []

    @property
    def next_wake(self) -> float | None:
        """When a `Tick` is due."""
        return self._retries[0][0] if self._retries else None

    def handle(self, event: m.Event) -> list[m.Command]:
        _HANDLERS[type(event)](self, event)
        self._dispatch()
        self._conclude()
        commands, self._commands = self._commands, []
        return commands

    def _added(self, event: m.Added) -> None:
        nodes = [_Node(work) for work in event.works]
        self._nodes.update((node.work.id, node) for node in nodes)
        self._open += len(nodes)
        self._exits += [node for node in nodes if node.work.on_exit]
        for node in nodes:
            if not node.work.on_exit:
                self._await(node, node.needs)

    def _prepared(self, event: m.Prepared) -> None:
        node = self._nodes[event.node]
        if node.phase == "ended":
            return
        if not event.to_run:
            reused: StepStatus = "reused" if event.total else "ran"
            self._end(node, "skipped" if event.skipped else reused)
            return
        node.enter("working")
        node.total, node.unsettled = event.total, len(event.to_run)
        self._enqueue(node, event.to_run)

    def _broke(self, event: m.Broke) -> None:
        node = self._nodes[event.node]
        if node.phase != "ended":
            self._end(node, "failed")

    def _expanded(self, event: m.Expanded) -> None:
        node = self._nodes[event.node]
        if node.phase == "ended":
            return
        self._added(m.Added(event.works))
        children = [work.id for work in event.works if not work.on_exit]
        node.enter("waiting")
        node.needs = list(event.needs) or children
        self._await(node, children)

    def _task_ended(self, event: m.TaskEnded) -> None:
        batch = self._batches[event.batch]
        node = batch.node
        del batch.open[event.task]
        node.sizer.task_took(event.seconds)
        if node.phase != "working":
            return
        if event.outcome == "failed":
            failures = node.failed_attempts[event.task] = node.failed_attempts[event.task] + 1
            if failures <= node.work.options.retries:
                delay = retry_delay(failures)
                heapq.heappush(self._retries, (event.now + delay, node.work.id, event.task))
                self._commands.append(m.Retrying(node.work.id, event.task, failures + 1, delay))
                return
        node.outcomes[event.outcome] += 1
        node.unsettled -= 1
        if not node.unsettled:
            self._end(node, node.verdict())

    def _batch_ended(self, event: m.BatchEnded) -> None:
        batch = self._batches.pop(event.batch)
        node = batch.node
        node.batches -= 1
        self._on_target[node.work.target] -= 1
        node.sizer.batch_ended(batch.size - len(batch.open), batch.size)
        if batch.open and node.phase == "working":
            node.queue.extendleft(reversed(batch.open))
            self._hungry[node.work.id] = node

    def _tick(self, event: m.Tick) -> None:
        while self._retries and self._retries[0][0] <= event.now:
            _, name, task = heapq.heappop(self._retries)
            if self._nodes[name].phase == "working":
                self._enqueue(self._nodes[name], [task])

    def _cancel(self, event: m.Cancel) -> None:
        spare_exits = not self._cancelled and not self._settled
        self._cancelled = True
        self._retries.clear()
        self._commands += map(m.Abort, self._batches)
        for node in self._nodes.values():
            if node.phase != "ended" and not (node.work.on_exit and spare_exits):
                self._mark(node, "cancelled")

    def _await(self, node: _Node, names: Iterable[str]) -> None:
        node.awaited = {name for name in names if self._nodes[name].phase != "ended"}
        for name in node.awaited:
            self._nodes[name].dependents.append(node)
        if not node.awaited and (status := self._start(node)):
            self._end(node, status)

    def _start(self, node: _Node) -> StepStatus | None:
        """Begin a node that awaits nothing, or say how it ends instead."""
        upstream = [self._nodes[name].status for name in node.needs]
        if any(status in _UNUSABLE for status in upstream):
            return "blocked"
        if "skipped" in upstream:
            return "skipped"
        self._prepare(node)
        return None

    def _prepare(self, node: _Node) -> None:
        node.enter("preparing")
        self._commands.append(m.Prepare(node.work.id))

    def _end(self, node: _Node, status: StepStatus) -> None:
        ending = deque([(node, status)])
        while ending:
            node, status = ending.popleft()
            self._mark(node, status)
            for dependent in node.dependents:
                dependent.awaited.remove(node.work.id)
                ready = not dependent.awaited and dependent.phase == "waiting"
                if ready and (inherited := self._start(dependent)):
                    ending.append((dependent, inherited))

    def _mark(self, node: _Node, status: StepStatus) -> None:
        node.enter("ended")
        node.status = status
        self._open -= 1
        self._failed = self._failed or status == "failed"
        self._hungry.pop(node.work.id, None)
        self._commands.append(m.Finish(node.work.id, status))

    def _enqueue(self, node: _Node, tasks: Iterable[int]) -> None:
        node.queue.extend(tasks)
        self._hungry[node.work.id] = node

    def _dispatch(self) -> None:
        fed = []
        for node in self._hungry.values():
            if len(self._batches) >= self._slots:
                break
            target = node.work.target
            on_target = self._target_limits.get(target) or self._slots
            lanes = min(self._slots, on_target, node.work.options.max_parallel or self._slots)
            while (
                node.queue
                and node.batches < lanes
                and self._on_target[target] < on_target
                and len(self._batches) < self._slots
            ):
                self._submit(node, node.sizer.size(len(node.queue), lanes))
            if not node.queue:
                fed.append(node.work.id)
        for name in fed:
            del self._hungry[name]

    def _submit(self, node: _Node, size: int) -> None:
        tasks = [node.queue.popleft() for _ in range(size)]
        self._batch_count += 1
        self._batches[self._batch_count] = _Batch(node, tasks)
        node.batches += 1
        self._on_target[node.work.target] += 1
        attempts = {task: node.failed_attempts[task] + 1 for task in tasks}
        self._commands.append(m.Submit(self._batch_count, node.work.id, attempts))

    def _conclude(self) -> None:
        if self._batches or self._stopped:
            return
        if not self._settled:
            exits = [node for node in self._exits if node.phase == "waiting"]
            if self._open > len(exits):
                return
            self._settled = True
            self._commands.append(m.Settle(self._status()))
            for node in exits:
                self._prepare(node)
        if not self._open:
            self._stopped = True
            self._commands.append(m.Stop(self._status()))

    def _status(self) -> RunStatus:
        return "cancelled" if self._cancelled else "failed" if self._failed else "succeeded"


_HANDLERS: dict[type, Any] = {
    m.Added: Scheduler._added,
    m.Prepared: Scheduler._prepared,
    m.Broke: Scheduler._broke,
    m.Expanded: Scheduler._expanded,
    m.TaskEnded: Scheduler._task_ended,
    m.BatchEnded: Scheduler._batch_ended,
    m.Tick: Scheduler._tick,
    m.Cancel: Scheduler._cancel,
}
