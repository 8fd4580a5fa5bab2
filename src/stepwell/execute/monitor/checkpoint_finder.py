"""Finding the checkpoint that a task can go on from, and saying why it can't."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stepwell.execute.logbook import Logbook, all_logbooks
from stepwell.execute.monitor.attempts import Attempts
from stepwell.execute.monitor.checkpoint import KEY_LENGTH, Checkpoint, first_attempt, holds_files
from stepwell.execute.monitor.remains import metrics_in, recover_local
from stepwell.execute.monitor.results import ResultRecorder
from stepwell.model.attempts import Attempt
from stepwell.model.errors import StepwellError
from stepwell.model.records import RunRecord, TaskRecord
from stepwell.reuse.tasks import Task
from stepwell.reuse.wording import sentence
from stepwell.store.checkpoints import is_running, stamp_of
from stepwell.store.liveness import is_alive

# These stand in the way of another run, but not of the one that made the checkpoint.
_ONLY_FOR_OTHER_RUNS = ("uncheckable", "unhashable", "setting", "context")


class _Found(NamedTuple):
    name: str
    attempt: Attempt
    logbook: Logbook | None  # if the attempt's host has died


class _Index:
    """Checkpoints' names by their key, and by the step and item that they were begun for."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[object, list[str]] = defaultdict(list)
        for name in names:
            _, step, task = name.split("/")
            index, _, rest = task.partition("-")
            self._names[rest[:KEY_LENGTH]].append(name)
            self._names[step, index].append(name)

    def of(self, task: Task) -> set[str]:
        entries = task.key[:KEY_LENGTH], (task.call.node.id, str(task.index))
        return {name for entry in entries for name in self._names.get(entry, ())}


class CheckpointFinder:
    """It serves one run or one job, and is safe to share between threads."""

    def __init__(self, filer: ResultRecorder) -> None:
        self._filer, self._store = filer, filer.store
        self._attempts, self._saved = Attempts(filer), filer.store.checkpoints

    def checkpoints(
        self, tasks: Sequence[Task], outputs: Path, say: Callable[[Task, str], None]
    ) -> dict[int, Checkpoint]:
        """Give each task of a batch its checkpoint. `outputs` holds their output folders."""
        filer, is_alone = self._filer, len(tasks) == 1
        checkpoints = {t.index: Checkpoint(filer, t, outputs, is_alone=is_alone) for t in tasks}
        if not tasks[0].call.node.is_step:
            return checkpoints
        facts = tasks[0].call.facts
        own = _Index(self._saved.names(f"{facts['run_id']}/{facts['step_id']}"))
        for task in tasks:
            if names := own.of(task) | self._earlier.of(task):
                self._choose(task, checkpoints[task.index], names, say)
        return checkpoints

    @cached_property
    def _earlier(self) -> _Index:
        """The checkpoints that were there when the first task began."""
        names = self._saved.names()
        if self._saved.are_copied:  # a host may have died before it made the first copy
            left = (logbook.checkpoint for logbook in all_logbooks(self._store.local))
            names.update(name for name in left if self._saved.folder(name).is_dir())
        return _Index(names)

    def _choose(
        self, task: Task, checkpoint: Checkpoint, names: set[str], say: Callable[[Task, str], None]
    ) -> None:
        found = filter(None, (self._idle(name, task) for name in names))
        notes = []
        for each in sorted(found, key=lambda f: (f.attempt.key != task.key, -f.attempt.heartbeat)):
            run_id = each.attempt.run_id
            is_own = run_id == task.call.facts["run_id"]
            if task.call.forced and not is_own:
                continue
            if each.attempt.key != task.key:
                if each.attempt.experiment == task.call.facts["experiment"]:
                    notes.append(self._kept_aside(each, "its code or arguments have changed"))
                continue
            attempt = self._completed(each, task)
            objections = list(self._attempts.objections(attempt, task))
            if objections:
                notes.append(self._kept_aside(each, sentence(objections[0])))
                if not is_own and all(each.kind in _ONLY_FOR_OTHER_RUNS for each in objections):
                    notes[-1] += f" `stepwell resume {run_id}` goes on from it."
            elif self._take(checkpoint, each, attempt):
                origin = "its checkpoint" if is_own else f"the checkpoint of run {run_id}"
                say(task, f"It goes on from {origin}.")
                return
        if notes:
            checkpoint.note = notes[0]
            say(task, notes[0])

    def _idle(self, name: str, task: Task) -> _Found | None:
        """The checkpoint with its last attempt, unless it is empty or another run is using it."""
        attempt = self._saved.attempt(name)
        if attempt and attempt.ended:
            return _Found(name, attempt, None)
        run_id = attempt.run_id if attempt else name.partition("/")[0]
        is_own = run_id == task.call.facts["run_id"]
        if attempt and is_running(attempt) and not is_own:
            return None
        if logbook := next(self._logbooks(name, run_id), None):
            if not is_own and self._is_at_work(logbook):
                return None
            if not (holds_files(self._saved.folder(name)) and logbook.has_ended()):
                return None
            first = replace(first_attempt(task), key=logbook.key, run_id=run_id)
            return _Found(name, attempt or replace(first, heartbeat=logbook.began), logbook)
        return _Found(name, attempt, None) if attempt else None

    def _logbooks(self, name: str, run_id: str) -> Iterator[Logbook]:
        newest_first = reversed(all_logbooks(self._store.local))
        return (each for each in newest_first if (each.checkpoint, each.run_id) == (name, run_id))

    def _is_at_work(self, logbook: Logbook) -> bool:
        run = self._run(logbook.run_id)
        is_driven = run is None or run.status == "running"
        return is_driven and is_alive(TaskRecord("running", logbook.began, logbook.keeper))

    def _run(self, run_id: str) -> RunRecord | None:
        with suppress(StepwellError):
            return self._store.journals.find(run_id)
        return None

    def _completed(self, found: _Found, task: Task) -> Attempt:
        attempt, saved = found.attempt, self._saved
        if found.logbook:
            attempt = self._attempts.after_death(attempt, task, found.logbook)
            return replace(attempt, metrics=metrics_in(found.logbook))
        if attempt.ended or saved.are_copied:
            return attempt
        # Its logbook is gone, so nothing tells what it read after its last record.
        is_recorded = attempt.stamp.startswith(stamp_of(saved.folder(found.name)))
        return attempt if is_recorded else replace(attempt, changed=["an input"])

    def _take(self, checkpoint: Checkpoint, found: _Found, attempt: Attempt) -> bool:
        if found.logbook is None:
            return checkpoint.go_on(found.name, attempt, None)
        if (run := self._run(attempt.run_id)) and run.status != "running":
            recover_local(self._store, run)  # before the files move on
        is_taken = checkpoint.go_on(found.name, attempt, Path(found.logbook.output_dir))
        if is_taken:
            shutil.rmtree(found.logbook.folder, ignore_errors=True)
        return is_taken

    def _kept_aside(self, found: _Found, cause: str) -> str:
        return (
            f"It starts afresh, as {cause}. The checkpoint of run {found.attempt.run_id} "
            f"is kept in {self._saved.location(found.name)}."
        )
