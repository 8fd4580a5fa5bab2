"""Turns queued tasks into batches, within the limits of the machine, the target and the step."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from stepwell.scheduler import messages as m
from stepwell.scheduler.capacity import Capacity, Demand, Grant
from stepwell.scheduler.nodes import NodeState

_JOBS_AT_ONCE = 100  # on a target without `max_parallel`


class Batch(NamedTuple):
    node: NodeState
    open: dict[int, None]  # the tasks that haven't ended, in order
    size: int
    grant: Grant | None


class _Line(NamedTuple):
    """Nodes that wait for the same thing, so that what stops one stops all behind it."""

    has_run: bool
    target: str
    demand: Demand | None


class Dispatcher:
    def __init__(
        self,
        capacity: Capacity,
        target_limits: Mapping[str, int | None],
        emit: Callable[[m.Submit], None],
    ) -> None:
        self.batches: dict[int, Batch] = {}
        self.preparing: set[str] = set()  # nodes that may soon want this machine
        self.ending: set[int] = set()  # batches that still hold a slot, but have no task left
        self._capacity = capacity
        self._target_limits = target_limits
        self._emit = emit
        self._lines: dict[_Line, OrderedDict[NodeState, int]] = {}  # with their turns
        self._turns, self._numbers = count(), count(1)
        self._on_target: Counter[str] = Counter()

    def line_up(self, node: NodeState) -> None:
        line = _Line(node.has_run, node.work.target, node.work.demand)
        self._lines.setdefault(line, OrderedDict()).setdefault(node, next(self._turns))

    def withdraw(self, node: NodeState) -> None:
        self.preparing.discard(node.work.id)
        for has_run in (False, True) if self._lines else ():
            self._leave(_Line(has_run, node.work.target, node.work.demand), node)

    def dispatch(self) -> None:
        machine_is_full = False
        # A step that hasn't begun goes before the rest of a map, so that a long one starts soon.
        for line in sorted(self._lines, key=self._rank):
            if not (line.demand and machine_is_full):
                machine_is_full |= self._serve(line)

    def submit(self, node: NodeState, tasks: Sequence[int], holds_capacity: bool = True) -> None:
        grant = None
        if holds_capacity and node.work.demand:
            grant = self._capacity.take(node.work.demand, self._rivals())
        number = next(self._numbers)
        self.batches[number] = Batch(node, dict.fromkeys(tasks), len(tasks), grant)
        node.batches += 1
        node.has_run = True
        self._on_target[node.work.target] += 1
        attempts = {task: node.failed_attempts[task] + 1 for task in tasks}
        self._emit(m.Submit(number, node.work.id, attempts, grant or Grant()))

    def release(self, number: int) -> None:
        """The batch has ended. Tasks that it never started go first in their queue again."""
        node, left, size, grant = self.batches.pop(number)
        self.ending.discard(number)
        node.batches -= 1
        self._on_target[node.work.target] -= 1
        if grant is not None and node.work.demand:
            self._capacity.give_back(node.work.demand, grant)
        node.sizer.batch_ended(size - len(left), size)
        if left and node.phase == "working":
            node.queue.extendleft(reversed(left))
            self.line_up(node)

    def _rank(self, line: _Line) -> tuple[bool, int]:
        return line.has_run, next(iter(self._lines[line].values()))

    def _serve(self, line: _Line) -> bool:
        """True if it waits for cores or memory. Later steps then wait too, or it would starve."""
        demand = line.demand
        limit = self._target_limits.get(line.target) or (
            self._capacity.slots if demand else _JOBS_AT_ONCE
        )

        def has_room() -> bool:
            fits = not demand or self._capacity.fits(demand)
            return fits and self._on_target[line.target] < limit

        seen, is_stopped = [], False
        for node in self._lines[line]:
            seen.append(node)
            lanes = min(limit, node.work.options.max_parallel or limit)
            while node.queue and node.batches < node.sizer.lanes(lanes):
                if is_stopped := not has_room():
                    break
                size = node.sizer.size(len(node.queue), lanes)
                self.submit(node, [node.queue.popleft() for _ in range(size)])
            if is_stopped:
                break
        for node in seen:
            if not node.queue or node.has_run != line.has_run:
                self._leave(line, node)
                if node.queue:
                    self.line_up(node)
        if not (is_stopped and demand) or self._on_target[line.target] >= limit:
            return False
        return not self._capacity.fits(demand._replace(gpus=0))

    def _leave(self, line: _Line, node: NodeState) -> None:
        if (nodes := self._lines.get(line)) is not None:
            nodes.pop(node, None)
            if not nodes:
                del self._lines[line]

    def _rivals(self) -> int:
        """How many batches may soon share this machine, with the one that is about to start."""
        rivals = self._capacity.in_use - len(self.ending) + 1 + len(self.preparing)
        waiting = chain.from_iterable(nodes for line, nodes in self._lines.items() if line.demand)
        for node in islice(waiting, self._capacity.slots):
            limits = node.work.options.max_parallel, self._target_limits.get(node.work.target)
            room = (limit - node.batches - 1 for limit in limits if limit)
            rivals += max(0, min([len(node.queue), *room]))
        return rivals
