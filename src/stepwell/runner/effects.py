"""What the tasks of a step changed in place and handed on, taken together."""

from itertools import islice

from stepwell.model.effects import Effects, Hold
from stepwell.model.records import Result

_MOST_KEPT = 100


class StepEffects:
    def __init__(self) -> None:
        self.changed: dict[str, list[str]] = {}
        self.trained: dict[str, list[str]] = {}
        self.altered: set[str] = set()  # the subjects in which more was done than to fill a gap
        self.holds: list[Hold] = []
        self.has_others = False  # it returned or wrote something
        self.has_metrics = False
        self.has_log = False

    def add(self, result: Result) -> None:
        effects = result.effects or Effects()
        for own, new in ((self.changed, effects.changed), (self.trained, effects.trained)):
            for subject, marks in new.items():
                own[subject] = list(dict.fromkeys([*own.get(subject, ()), *marks]))[:_MOST_KEPT]
        self.altered.update(effects.changed.keys() - effects.filled)
        self.holds += islice((h for h in effects.holds if h not in self.holds), self._room())
        self.has_metrics |= bool(result.metrics)
        self.has_log |= bool(result.log)
        self.has_others = self.has_others or bool(
            result.value is None
            or result.value.text != "null"
            or result.outputs
            or result.written
            or result.uncheckable
            or any(read.kind == "output" for read in result.reads)
        )

    def _room(self) -> int:
        return max(0, _MOST_KEPT - len(self.holds))
