"""Task processes that wait for the next batch of their map."""

import threading
from collections import Counter
from typing import NamedTuple

from stepwell.execute.messages import BatchSpec
from stepwell.execute.monitor.channels import TaskChannels

# Checking for traces costs about as much as a fork, so after one a map has to show that it pays.
_ITEMS_AFTER_A_TRACE = 30
_MOST_WAITING = 8


class Kind(NamedTuple):
    """What the batches that share a process have in common."""

    step_id: str
    variables: frozenset[tuple[str, str]]


def kind_of(spec: BatchSpec) -> Kind:
    return Kind(spec.facts["step_id"], frozenset(spec.setting.variables.items()))


class IdleProcessPool:
    """The processes that no item has left a trace in. Safe to share between threads."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Kind, TaskChannels]] = []
        self._credit: Counter[Kind] = Counter()
        self._lock = threading.Lock()

    def is_worthwhile(self, kind: Kind, spec: BatchSpec) -> bool:
        return spec.tasks[0].item is not None and self._credit[kind] >= 0

    def take(self, kind: Kind) -> TaskChannels | None:
        with self._lock:
            for position, (other, _) in enumerate(self._waiting):
                if other == kind:
                    return self._waiting.pop(position)[1]
        return None

    def give_back(self, kind: Kind, lines: TaskChannels, brief_items: int, was_asked: bool) -> None:
        """After a batch, whose process `was_asked` to stay or wasn't."""
        stayed = lines.is_waiting
        with self._lock:
            if was_asked and not stayed:
                self._credit[kind] = -_ITEMS_AFTER_A_TRACE
            elif brief_items:
                self._credit[kind] += brief_items
            else:
                self._credit[kind] = min(self._credit[kind], 0)
            if stayed:
                self._waiting.append((kind, lines))
                if len(self._waiting) <= _MOST_WAITING:
                    return
                lines = self._waiting.pop(0)[1]
        lines.close()

    def close(self) -> None:
        for _, lines in self._waiting:  # so that they end side by side
            lines.reports.close()
        while self._waiting:
            self._waiting.pop()[1].close()
