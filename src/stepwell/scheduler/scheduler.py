"""Decides what happens next. It knows nothing of values, stores or processes."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

from stepwell.model.records import RunStatus, StepStatus
from stepwell.scheduler import messages as m
from stepwell.scheduler.capacity import Capacity, Grant
from stepwell.scheduler.pacing import PROBE_SECONDS, BatchSizer, retry_delay

Phase = Literal["waiting", "preparing", "working", "ended"]

_TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    "waiting": ("preparing", "ended"),
    "preparing": ("working", "ended"),
    "working": ("waiting", "ended"),  # a dynamic pipeline waits again, for the nodes it made
    "ended": (),
}
_JOBS_AT_ONCE = 100  # on a target without `max_parallel`
_PROBE = -1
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


class _Batch:
    def __init__(self, node: _Node, tasks: Iterable[int], grant: Grant | None) -> None:
        self.node = node
        self.open = dict.fromkeys(tasks)
        self.size = len(self.open)
        self.grant = grant


class Scheduler:
    def __init__(self, capacity: Capacity, target_limits: Mapping[str, int | None]) -> None:
        self._capacity = capacity
        self._target_limits = target_limits
        self._nodes: dict[str, _Node] = {}
        self._open = 0
        self._exits: list[_Node] = []
        self._hungry: dict[str, _Node] = {}  # nodes with queued tasks, oldest first
        self._batches: dict[int, _Batch] = {}
        self._batch_count = 0
        self._on_target: Counter[str] = Counter()
        self._preparing: set[str] = set()  # those that would run on this machine
        self._timers: list[tuple[float, str, int]] = []  # to retry a task, or to end a probe
        self._cancelled = False
        self._failed = False
        self._settled = False
        self._stopped = False
        self._commands: list[m.Command] = []

    @property
    def next_wake(self) -> float | None:
        """When a `Tick` is due."""
        return self._timers[0][0] if self._timers else None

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
        self._preparing.discard(event.node)
        node.total, node.unsettled = event.total, len(event.to_run)
        node.sizer = BatchSizer(event.as_jobs)
        for tasks in event.under_way:
            self._submit(node, tasks, holds_capacity=False)
        begun = {task for tasks in event.under_way for task in tasks}
        self._enqueue(node, (task for task in event.to_run if task not in begun))

    def _broke(self, event: m.Broke) -> None:
        node = self._nodes[event.node]
        if node.phase != "ended":
            self._commands += (m.Abort(n) for n, b in self._batches.items() if b.node is node)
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
        if event.outcome != "reused":
            node.sizer.task_took(event.seconds)
        if node.phase != "working":
            return
        if event.outcome == "failed":
            failures = node.failed_attempts[event.task] = node.failed_attempts[event.task] + 1
            if failures <= node.work.options.retries:
                delay = retry_delay(failures)
                heapq.heappush(self._timers, (event.now + delay, node.work.id, event.task))
                self._commands.append(m.Retrying(node.work.id, event.task, failures + 1, delay))
                return
        node.outcomes[event.outcome] += 1
        node.unsettled -= 1
        if not node.unsettled:
            self._end(node, node.verdict())

    def _batch_started(self, event: m.BatchStarted) -> None:
        node = self._batches[event.batch].node
        if node.sizer.probing and node.queue:
            heapq.heappush(self._timers, (event.now + PROBE_SECONDS, node.work.id, _PROBE))

    def _batch_ended(self, event: m.BatchEnded) -> None:
        batch = self._batches.pop(event.batch)
        node = batch.node
        node.batches -= 1
        self._on_target[node.work.target] -= 1
        if batch.grant is not None and node.work.demand:
            self._capacity.give_back(node.work.demand, batch.grant)
        node.sizer.batch_ended(batch.size - len(batch.open), batch.size)
        if batch.open and node.phase == "working":
            node.queue.extendleft(reversed(batch.open))
            self._hungry[node.work.id] = node

    def _tick(self, event: m.Tick) -> None:
        while self._timers and self._timers[0][0] <= event.now:
            _, name, task = heapq.heappop(self._timers)
            if task == _PROBE:
                self._nodes[name].sizer.probing = False
            elif self._nodes[name].phase == "working":
                self._enqueue(self._nodes[name], [task])

    def _cancel(self, event: m.Cancel) -> None:
        spare_exits = not self._cancelled and not self._settled
        self._cancelled = True
        self._timers.clear()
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
        if node.work.demand:
            self._preparing.add(node.work.id)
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
        self._preparing.discard(node.work.id)
        self._commands.append(m.Finish(node.work.id, status))

    def _enqueue(self, node: _Node, tasks: Iterable[int]) -> None:
        node.queue.extend(tasks)
        self._hungry[node.work.id] = node

    def _dispatch(self) -> None:
        machine_is_full = False
        # A step that hasn't begun goes before the rest of a map, so that a long one starts soon.
        for node in sorted(self._hungry.values(), key=lambda node: node.has_run):
            demand = node.work.demand
            if demand and machine_is_full:
                continue
            on_target = self._target_limits.get(node.work.target) or (
                self._capacity.slots if demand else _JOBS_AT_ONCE
            )
            lanes = min(on_target, node.work.options.max_parallel or on_target)
            while (
                node.queue
                and node.batches < node.sizer.lanes(lanes)
                and self._on_target[node.work.target] < on_target
            ):
                if demand and not self._capacity.fits(demand):
                    # Later steps don't jump the queue for cores, or a large one would starve.
                    machine_is_full = not self._capacity.fits(demand._replace(gpus=0))
                    break
                size = node.sizer.size(len(node.queue), lanes)
                self._submit(node, [node.queue.popleft() for _ in range(size)])
            if not node.queue:
                del self._hungry[node.work.id]

    def _submit(self, node: _Node, tasks: Sequence[int], holds_capacity: bool = True) -> None:
        grant = None
        if holds_capacity and node.work.demand:
            grant = self._capacity.take(node.work.demand, self._rivals())
        self._batch_count += 1
        self._batches[self._batch_count] = _Batch(node, tasks, grant)
        node.batches += 1
        node.has_run = True
        self._on_target[node.work.target] += 1
        attempts = {task: node.failed_attempts[task] + 1 for task in tasks}
        self._commands.append(m.Submit(self._batch_count, node.work.id, attempts, grant or Grant()))

    def _rivals(self) -> int:
        """How many batches may soon share this machine, with the one that is about to start."""
        rivals = self._capacity.in_use + 1 + len(self._preparing)
        for node in islice(self._hungry.values(), self._capacity.slots):
            if node.work.demand:
                limits = node.work.options.max_parallel, self._target_limits.get(node.work.target)
                room = (limit - node.batches - 1 for limit in limits if limit)
                rivals += max(0, min([len(node.queue), *room]))
        return rivals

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
    m.BatchStarted: Scheduler._batch_started,
    m.BatchEnded: Scheduler._batch_ended,
    m.Tick: Scheduler._tick,
    m.Cancel: Scheduler._cancel,
}
