"""Queued tasks become batches, within the limits of the machine, the target and the step."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from stepwell.scheduler.messages import Demand, Grant, Submit
from stepwell.scheduler.nodes import NodeState

JOBS_AT_ONCE = 100  # This is the limit of a target without `max_parallel`.


class Capacity:
    """It keeps count of the slots, cores, memory and GPUs of this machine that are free."""

    def __init__(self, slots: int, cores: int, memory: int = 0, gpus: Sequence[str] = ()) -> None:
        self.slots = slots
        self.in_use = 0
        self._cores = cores
        self._free_cpus = float(cores)
        self._free_memory = memory
        self._free_gpus = list(gpus)

    def lack(self, demand: Demand) -> str:
        """Name what a batch with this demand would have to wait for, or give ""."""
        if self.in_use >= self.slots:
            return "a slot"
        if self._cpus(demand) > self._free_cpus + 1e-9:
            return "cores"
        if demand.memory > self._free_memory:
            return "memory"
        return "GPUs" if demand.gpus > len(self._free_gpus) else ""

    def take(self, demand: Demand, rivals: int) -> Grant:
        """Reserve a batch's share. Soon `rivals` batches may run together, this one included."""
        self.in_use += 1
        self._free_cpus -= self._cpus(demand)
        self._free_memory -= demand.memory
        gpus, self._free_gpus = self._free_gpus[: demand.gpus], self._free_gpus[demand.gpus :]
        if demand.cpus:
            return Grant(tuple(gpus), math.ceil(demand.cpus))
        sharing = min(rivals, self.slots)
        return Grant(tuple(gpus), max(1, self._cores // sharing) if sharing > 1 else None)

    def give_back(self, demand: Demand, grant: Grant) -> None:
        self.in_use -= 1
        self._free_cpus += self._cpus(demand)
        self._free_memory += demand.memory
        self._free_gpus += grant.gpus

    def _cpus(self, demand: Demand) -> float:
        # A `-j` above the cores says that steps mostly wait.
        return demand.cpus or min(1, self._cores / self.slots)


class RunningBatch(NamedTuple):
    """This is a batch that was submitted, and whose end hasn't been confirmed."""

    node: NodeState
    open: dict[int, None]  # These tasks haven't ended. They keep their order.
    size: int
    grant: Grant | None  # It is None if the batch takes nothing of this machine.


class _Line(NamedTuple):
    """The nodes of one line wait for the same thing, so what stops one stops all behind it."""

    has_run: bool
    target: str
    demand: Demand | None


class Dispatcher:
    """It decides whose tasks start next. An event costs the same however many nodes wait."""

    def __init__(
        self,
        capacity: Capacity,
        target_limits: Mapping[str, int | None],
        emit: Callable[[Submit], None],
    ) -> None:
        self.batches: dict[int, RunningBatch] = {}
        self.preparing: set[str] = set()  # These nodes may soon want this machine.
        self.ending: set[int] = set()  # These batches hold a slot, but have no task left.
        self._capacity = capacity
        self._target_limits = target_limits
        self._emit = emit
        self._lines: dict[_Line, OrderedDict[NodeState, int]] = {}  # Each node has its turn.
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
        self.batches[number] = RunningBatch(node, dict.fromkeys(tasks), len(tasks), grant)
        node.batches += 1
        node.has_run = True
        self._on_target[node.work.target] += 1
        attempts = {task: node.failed_attempts[task] + 1 for task in tasks}
        self._emit(Submit(number, node.work.id, attempts, grant or Grant()))

    def release(self, number: int) -> None:
        """Free what an ended batch held. Tasks that it never started go first in the queue."""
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

    def obstacle(self, node: NodeState) -> str:
        """Say what keeps the node's queued tasks from starting."""
        work = node.work
        if node.batches >= (work.options.max_parallel or math.inf):
            return f"its max_parallel of {work.options.max_parallel}"
        if work.demand and (lack := self._capacity.lack(work.demand)):
            return f"{lack} of this machine"
        if self._on_target[work.target] >= (limit := self._limit(work.target, work.demand)):
            return f"room on '{work.target}', which runs {limit} at once"
        return "the time of its first items" if node.sizer.probing else "a step that came first"

    def _limit(self, target: str, demand: Demand | None) -> int:
        default = self._capacity.slots if demand else JOBS_AT_ONCE
        return self._target_limits.get(target) or default

    def _rank(self, line: _Line) -> tuple[bool, int]:
        return line.has_run, next(iter(self._lines[line].values()))

    def _serve(self, line: _Line) -> bool:
        """Start what fits, and tell whether the line now waits for a slot, cores or memory.

        Later lines then have to wait too, or this one would starve.
        """
        demand, limit = line.demand, self._limit(line.target, line.demand)

        def has_room() -> bool:
            fits = not (demand and self._capacity.lack(demand))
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
        return bool(self._capacity.lack(demand._replace(gpus=0)))

    def _leave(self, line: _Line, node: NodeState) -> None:
        if (nodes := self._lines.get(line)) is not None:
            nodes.pop(node, None)
            if not nodes:
                del self._lines[line]

    def _rivals(self) -> int:
        """Count the batches that may soon share this machine, with the one about to start."""
        rivals = self._capacity.in_use - len(self.ending) + 1 + len(self.preparing)
        waiting = chain.from_iterable(nodes for line, nodes in self._lines.items() if line.demand)
        for node in islice(waiting, self._capacity.slots):
            limits = node.work.options.max_parallel, self._target_limits.get(node.work.target)
            room = (limit - node.batches - 1 for limit in limits if limit)
            rivals += max(0, min([len(node.queue), *room]))
        return rivals
