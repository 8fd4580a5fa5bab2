"""All the runs of a store, in memory, so that any of their fields can be searched."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwell.filesystems.concurrency import concurrently
from stepwell.model.errors import StepwellError
from stepwell.model.records import RunRecord
from stepwell.reports.runs import flat_params, headline_metrics, steps_so_far
from stepwell.store.store import Store

_BATCH = 100
_PATIENCE_SECONDS = 0.3
_PASS_SECONDS = 3
_LONGEST_REST_SECONDS = 10


class Entry(NamedTuple):
    run: RunRecord
    counts: dict[str, int]
    fields: dict[str, Any]  # `labels.build`, `params.alpha`, `metrics.train.mse`
    words: str  # what a bare word is looked for in


class Snapshot(NamedTuple):
    entries: list[Entry]  # newest first
    damaged: int
    unread: int | None  # None until the runs have been counted


class RunIndex:
    """Filled newest first by a thread, which works only while someone is looking."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: dict[str, Entry | None] = {}  # None for a damaged run
        self._snapshot = Snapshot([], 0, None)
        self._to_revisit: list[str] = []
        self._fault: StepwellError | None = None
        self._due = 0.0
        self._idle = threading.Lock()

    def snapshot(self) -> Snapshot:
        """Up to date if that takes only a moment, else as far as it has got."""
        if time.monotonic() >= self._due and self._idle.acquire(blocking=False):
            reader = threading.Thread(target=self._refresh, name="stepwell-index", daemon=True)
            reader.start()
            reader.join(_PATIENCE_SECONDS)
        if self._fault:
            raise self._fault.with_traceback(None)
        return self._snapshot

    def _refresh(self) -> None:
        started = time.monotonic()
        try:
            while not self._read_for_a_while():
                started = time.monotonic()
        except StepwellError as error:
            self._fault = error
        finally:
            now = time.monotonic()
            self._due = now + min(2 * (now - started), _LONGEST_REST_SECONDS)
            self._idle.release()

    def _read_for_a_while(self) -> bool:
        """Whether all is read. A long first reading stops now and then to look for news."""
        names = self._store.journals.names()[::-1]
        self._entries = {name: self._entries[name] for name in names if name in self._entries}
        self._read(self._changeable())
        self._fault = None
        unread = [name for name in names if name not in self._entries]
        deadline = time.monotonic() + _PASS_SECONDS
        while True:
            self._read(unread[:_BATCH])
            del unread[:_BATCH]
            entries = [entry for name in names if (entry := self._entries.get(name))]
            self._snapshot = Snapshot(entries, len(self._entries) - len(entries), len(unread))
            if not unread or time.monotonic() > deadline:
                return not unread

    def _changeable(self) -> list[str]:
        """Running runs and the newest, and in turns the others, as one may have been resumed."""
        statuses = {name: entry and entry.run.status for name, entry in self._entries.items()}
        running = [name for name, status in statuses.items() if status == "running"]
        unfinished = [name for name, status in statuses.items() if status != "succeeded"]
        turn = self._to_revisit or list(statuses)
        self._to_revisit = turn[_BATCH:]
        wanted = dict.fromkeys([*running, *unfinished[:_BATCH], *turn[:_BATCH]])
        return [name for name in wanted if name in statuses]

    def _read(self, names: Sequence[str]) -> None:
        def renewed(named: tuple[str, RunRecord | None]) -> Entry | None:
            known, run = self._entries.get(named[0]), named[1]
            if known and known.run == run and known.run.status != "running":
                return known
            return self._entry(run) if run else None

        runs = list(zip(names, self._store.journals.named(names), strict=True))
        entries = map(renewed, runs) if self._store.folder else concurrently(renewed, runs)
        self._entries.update(zip(names, entries, strict=True))

    def _entry(self, run: RunRecord) -> Entry:
        steps = steps_so_far(self._store, run).values()
        groups = {"labels": run.labels, "params": flat_params(run)}
        fields = {f"{g}.{name}": v for g, values in groups.items() for name, v in values.items()}
        words = [run.id, run.status, run.experiment, run.pipeline, *map(str, fields.values())]
        fields |= {f"metrics.{name}": value for name, value in headline_metrics(steps).items()}
        counts: dict[str, int] = Counter(step.status for step in steps)
        return Entry(run, counts, fields, "\n".join(words).casefold())
