"""Task processes that wait for another call of their function.

A step that is called again and again, and is over in a moment, is a map in all but name. So its
calls share a process on the same terms as a map's items: until one of them leaves a trace.
"""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from stepwell.model.graph import Callee
from stepwell.worker.hosting.lines import Lines
from stepwell.worker.messages import BatchSpec

# Checking for traces costs about as much as a fork, so a step first has to show that it pays.
_CALLS_BEFORE_SHARING = 3
_CALLS_AFTER_A_TRACE = 30
_CALLS_IN_A_LOOP = 10  # in the graph; with so many to come, trying costs less than waiting
_MOST_WAITING = 8


class Kind(NamedTuple):
    """All that a process is set up with."""

    callee: Callee
    observe: str
    env: tuple[str, ...]
    variables: frozenset[tuple[str, str]]
    only_for: str  # a step's id


def kind_of(spec: BatchSpec) -> Kind:
    # A file may change between two steps, and a cache in the process wouldn't notice.
    values = (*spec.fixed.values(), *(task.item for task in spec.tasks if task.item))
    only_for = spec.facts["step_id"] if any(True for v in values for _ in v.data()) else ""
    variables = frozenset(spec.setting.variables.items())
    return Kind(spec.callee, spec.observe, tuple(spec.env), variables, only_for)


class Standby:
    """Safe to share between threads."""

    def __init__(self, callees: Iterable[Callee] = ()) -> None:
        self._calls = Counter(callees)
        self._waiting: list[tuple[Kind, Lines]] = []
        self._credit: Counter[Kind] = Counter()
        self._lock = threading.Lock()

    def is_worthwhile(self, kind: Kind, spec: BatchSpec) -> bool:
        is_map = spec.tasks[0].item is not None
        is_loop = self._calls[kind.callee] >= _CALLS_IN_A_LOOP and not kind.only_for
        if is_loop and kind not in self._credit:
            self._credit[kind] = _CALLS_BEFORE_SHARING
        return self._credit[kind] >= (0 if is_map else _CALLS_BEFORE_SHARING)

    def take(self, kind: Kind) -> Lines | None:
        with self._lock:
            for position, (other, _) in enumerate(self._waiting):
                if other == kind:
                    return self._waiting.pop(position)[1]
        return None

    def give_back(self, kind: Kind, lines: Lines, brief_calls: int, was_asked: bool) -> None:
        """After a batch, whose process `was_asked` to stay or wasn't."""
        stayed = lines.is_waiting
        with self._lock:
            if was_asked and not stayed:
                self._credit[kind] = -_CALLS_AFTER_A_TRACE
            elif brief_calls:
                self._credit[kind] += brief_calls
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
