"""The few runs that are being looked at, kept so that polling them is cheap."""

import threading
import time
from typing import NamedTuple

from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.records import RunRecord, StepRecord
from stepwell.reports.runs import steps_so_far
from stepwell.store.store import Store

_MOST_KEPT = 8


class OpenRun(NamedTuple):
    record: RunRecord
    steps: dict[str, StepRecord]
    is_cut_short: bool
    fresh_until: float

    def step(self, step_id: str) -> StepRecord:
        if step_id not in self.steps:
            hint = suggest(step_id, self.steps, "steps")
            raise UsageError(f"the run has no step '{step_id}'", hint)
        return self.steps[step_id]


class OpenRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, OpenRun] = {}
        self._lock = threading.Lock()

    def read(self, wanted: str) -> OpenRun:
        """By its id, a prefix of that, or `latest`."""
        journals, kept = self._store.journals, self._kept.get(wanted)
        started = time.monotonic()
        record = journals.reread(kept.record) if kept else journals.find(wanted)
        is_same = kept is not None and kept.record == record
        if kept and is_same and (record.status != "running" or started < kept.fresh_until):
            return kept
        steps = steps_so_far(self._store, record)
        is_cut_short = journals.is_cut_short(record)
        now = time.monotonic()
        # A journal that is slow to read is read less often.
        run = OpenRun(record, steps, is_cut_short, now + (now - started))
        with self._lock:
            self._kept[record.id] = run
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return run
