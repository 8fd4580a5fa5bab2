"""The budgets of the driver's machine."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    """What one batch needs of this machine. Without `cpus` it shares the cores evenly."""

    cpus: float | None = None
    memory: int = 0
    gpus: int = 0


class Grant(NamedTuple):
    gpus: tuple[str, ...] = ()
    threads: int | None = None  # None if it may use the whole machine


class Capacity:
    def __init__(self, slots: int, cores: int, memory: int = 0, gpus: Sequence[str] = ()) -> None:
        self.slots = slots
        self.in_use = 0
        self._cores = cores
        self._free_cpus = float(cores)
        self._free_memory = memory
        self._free_gpus = list(gpus)

    def fits(self, demand: Demand) -> bool:
        return (
            self.in_use < self.slots
            and self._cpus(demand) <= self._free_cpus + 1e-9
            and demand.memory <= self._free_memory
            and demand.gpus <= len(self._free_gpus)
        )

    def take(self, demand: Demand, rivals: int) -> Grant:
        """`rivals` is how many batches may soon be running together, this one included."""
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
