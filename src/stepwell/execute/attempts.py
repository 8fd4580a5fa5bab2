"""Works out what a task had read when it saved its checkpoint, and whether that still holds."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from stepwell.execute.messages import FETCHED_FILE, Logbook, TaskReport
from stepwell.execute.results import reported_reads
from stepwell.fingerprint.code.sources import loaded_sources
from stepwell.fingerprint.generators import global_generator_names
from stepwell.model.attempts import Attempt
from stepwell.model.reads import Read
from stepwell.model.records import Reason
from stepwell.model.tasks import TaskOutcome
from stepwell.model.urls import without_credentials
from stepwell.observe import network
from stepwell.observe.hooks.journal import WHOLE
from stepwell.observe.machine import value_of
from stepwell.observe.observation import Observation, last_save, observed, without_reads_after
from stepwell.observe.scope import PathScope
from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import accepts_uncheckable, never_reused
from stepwell.reuse.footprint import FileState, OwnChanges, place_of
from stepwell.reuse.kinds import (
    ContextFact,
    DataLocation,
    FileContent,
    ImportedModule,
    LibraryVersion,
    MachineKind,
    RandomSeed,
    RunLabel,
    Variable,
    kind_named,
)
from stepwell.reuse.tasks import Call, Task
from stepwell.reuse.wording import uncheckable_reason
from stepwell.store.checkpoints import stamp_of
from stepwell.store.trees import digest_of


def circumstances(call: Call) -> dict[str, str]:
    """Return, by kind of read, a digest of all that a task of this call could find."""
    raw = tuple(vars(os.environ)["_data"].items())
    return {
        Variable.name: _digest_of_variables(raw, *call.visibility.env.items()),
        RunLabel.name: digest_of(sorted(call.labels.items())),
        RandomSeed.name: digest_of(
            sorted((n, seed.digest) for n, seed in call.node.sharing.seeds.items())
        ),
    }


@lru_cache(maxsize=8)
def _digest_of_variables(_raw: object, *own: tuple[str, str | None]) -> str:
    """Digest the environment. `_raw` keys the cache, as decoding it each time is slow."""
    return digest_of(value_of(WHOLE, _environ(dict(own))))


def _environ(own: Mapping[str, str | None]) -> Mapping[str, str]:
    variables = {**os.environ, **own}
    return {name: value for name, value in variables.items() if value is not None}


def _is_retry(attempt: Attempt, task: Task) -> bool:
    """Tell whether the driver that began the attempt is trying again."""
    return attempt.run_id == task.call.facts["run_id"] and not task.call.resumed


class AttemptTracker:
    """Brings attempts up to date from their logbooks, and decides whether they still hold.

    A checkpoint is like a partial result, so a task may go on from it only if nothing that led to
    it has changed.
    """

    def __init__(self, current: CurrentState) -> None:
        self._current, self._store = current, current.store

    def observe(
        self, noted: Attempt, task: Task, logbook: Logbook, stamp: str
    ) -> tuple[TaskReport, int]:
        """Report what the task had read when its files got this stamp, and in how many events."""
        folders = [self._store.checkpoints.folder(logbook.checkpoint), Path(logbook.output_dir)]
        events, end = logbook.events(), noted.events
        if stamp != noted.stamp:
            end = last_save(events, folders, logbook.began)
        events = [*logbook.shared_imports(), *without_reads_after(events, end)]
        environ = _environ(task.call.visibility.env)
        observation = observed(
            events, self._scope(logbook), logbook.declared, environ, is_traced=logbook.is_traced
        )
        observation.env |= {name: environ.get(name) for name in logbook.variables}
        # Only the task's own report tells whether it drew, so every seed counts.
        context = [
            *logbook.notes("read"),
            *((RandomSeed.name, name) for name in global_generator_names()),
        ]
        return TaskReport(
            TaskOutcome(task.index, "stopped"), observation=observation, noted=context
        ), end

    def with_reads(
        self, before: Attempt, task: Task, logbook: Logbook, report: TaskReport
    ) -> Attempt:
        """Add what the report has seen to the reads of an attempt."""
        observation = report.observation or Observation()
        footprint = self._files(logbook).footprint(observation)
        reads, uncheckable, changed = reported_reads(self._current, task, report, footprint, {})
        traffic = observation.traffic if task.call.nodes > 1 else None
        if traffic:
            uncheckable -= network.doubts([traffic])
            traffic = replace(traffic, addresses=network.own_addresses())
        own = OwnChanges(observation.events, self._scope(logbook))
        consumed, holds = own.consumed(changed), self._files(logbook).holds
        reads.update(before.reads)
        outdated = {read for read in reads if own.may_explain(read) and not holds(read)}
        left = [Read(own.kind_to_check(read), read.subject, "") for read in (*outdated, *consumed)]
        known = {read.subject for read in before.altered}
        subjects = {read.subject for read in consumed}
        return replace(
            before,
            seen=seen_in(report),
            traffic=traffic,
            reads=sorted(reads - outdated),
            uncheckable=sorted({*before.uncheckable, *uncheckable}),
            changed=sorted({*before.changed, *changed} - subjects),
            altered=self._as_left([*before.altered, *left], logbook, own.may_explain),
            found=sorted({*before.found, *(r for r in outdated if r.subject not in known)}),
            consumed=sorted({*before.consumed, *subjects}),
            written=sorted({*before.written, *footprint.written}),
        )

    def after_death(self, noted: Attempt, task: Task, logbook: Logbook) -> Attempt:
        """Complete an attempt whose monitor has died. `task` would go on from it."""
        folder = self._store.checkpoints.folder(logbook.checkpoint)
        report, _ = self.observe(noted, task, logbook, stamp_of(folder, Path(logbook.output_dir)))
        own = OwnChanges((report.observation or Observation()).events, self._scope(logbook))
        if seen_in(report) == noted.seen:
            attempt = replace(noted, altered=self._as_left(noted.altered, logbook, own.has_written))
        else:
            attempt = self.with_reads(noted, task, logbook, report)
            known = {(read.kind, read.subject) for read in noted.reads}
            late = [read for read in attempt.reads if (read.kind, read.subject) not in known]
            attempt.changed += self._unsure(late, noted, task, logbook)
        attempt.changed = [*attempt.changed, *self._edited_since(attempt, noted, logbook, own)]
        fetched = Path(logbook.folder, FETCHED_FILE)
        if not _is_retry(noted, task) and _any_changed([fetched], noted.heartbeat):
            attempt = replace(attempt, changed=[*attempt.changed, "a remote file"])
        return attempt

    def objections(self, attempt: Attempt, task: Task) -> Iterator[Reason]:
        """Yield the reasons why the task can't go on from the attempt's checkpoint."""
        call, current = task.call, self._current
        for subject in attempt.changed:
            yield Reason("file", subject, "may have changed since it was read")
        # What it changed itself may be as it left it, or as it found it, as on a fresh machine.
        undone = {read.subject for read in attempt.found if current.holds(read, task)}
        altered = [read for read in attempt.altered if read.subject not in undone]
        for read in attempt.reads if _is_retry(attempt, task) else attempt.reads + altered:
            if reason := current.why_changed(read, task):
                yield reason
        if attempt.run_id == call.facts["run_id"]:
            return
        options = call.node.options
        for name, value in task.keyed().items():
            if value.unhashable:
                yield Reason("unhashable", name, value.unhashable)
        if never_reused(options):
            yield Reason("setting", "cache=False")
        elif not accepts_uncheckable(options):
            yield from map(uncheckable_reason, attempt.uncheckable)
        elif options.max_age and time.time() - attempt.heartbeat >= options.max_age:
            yield Reason("setting", "max_age")

    def _scope(self, logbook: Logbook) -> PathScope:
        return PathScope(Path(logbook.root), self._store.own)

    def _files(self, logbook: Logbook) -> FileState:
        store = self._store
        return FileState(Path(logbook.root), store.digests, store.conceal, store.own)

    def _as_left(
        self, reads: list[Read], logbook: Logbook, is_own: Callable[[Read], bool]
    ) -> list[Read]:
        """Give the reads that the task has outdated the states that they have now."""
        state = self._files(logbook).state
        return sorted(
            {Read(r.kind, r.subject, state(r.kind, r.subject)) if is_own(r) else r for r in reads}
        )

    def _edited_since(
        self, attempt: Attempt, noted: Attempt, logbook: Logbook, own: OwnChanges
    ) -> list[str]:
        """Name what the task changed itself, and something else has changed since its death."""
        checkpoint = self._store.checkpoints.folder(logbook.checkpoint)
        end, scope = logbook.end(checkpoint), self._scope(logbook)
        late = {*attempt.altered} - {*noted.altered}
        # The fallback observer takes any change to a path that the code names for the task's own.
        guessed = (FileContent.read(path, "") for path in {*attempt.written} - {*noted.written})
        late.update(read for read in guessed if not own.has_written(read))
        return sorted(read.subject for read in late if _any_changed([place_of(read, scope)], end))

    def _unsure(self, late: list[Read], noted: Attempt, task: Task, logbook: Logbook) -> list[str]:
        """Name the reads that nobody noted in time, and that may have found another state.

        The journal has the state of each file, but only the names of everything else.
        """
        if _is_retry(noted, task):
            return []
        now = circumstances(task.call)
        sure = {read.kind for read in late if isinstance(kind_named(read.kind), MachineKind)}
        sure -= now.keys()
        sure.update(kind for kind in now if now[kind] == logbook.circumstances.get(kind))
        places = [without_credentials(d.origin or d.location) for d in task.data().values()]
        if places == logbook.places:
            sure.add(DataLocation.name)
        if not _any_changed([each for each in sys.path if "-packages" in each], logbook.began):
            sure.add(LibraryVersion.name)
        if not _any_changed(loaded_sources(), logbook.began):
            sure.add(ImportedModule.name)
        if noted.run_id == task.call.facts["run_id"]:
            sure.add(ContextFact.name)
        return [read.subject for read in late if read.kind not in sure]


def seen_in(report: TaskReport) -> str:
    """Return a digest that stays the same while the task reads and writes nothing new."""
    return digest_of(*(report.observation or Observation()).summary(), report.noted)


def _any_changed(paths: Iterable[str | Path], since: float) -> bool:
    return any(os.path.exists(path) and os.stat(path).st_ctime > since for path in paths)
