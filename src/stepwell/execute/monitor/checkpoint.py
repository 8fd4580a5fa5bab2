"""One task's checkpoint, from the start of an attempt to its end."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stepwell.execute.logbook import Logbook
from stepwell.execute.monitor.attempts import Attempts, seen_in
from stepwell.execute.monitor.results import ResultRecorder
from stepwell.model.attempts import Attempt
from stepwell.model.metrics import continued
from stepwell.model.reads import Read
from stepwell.model.records import MetricPoint
from stepwell.reuse.tasks import Task
from stepwell.store.checkpoints import OUTPUTS, stamp_of
from stepwell.store.liveness import HEARTBEAT_SECONDS, this_driver

KEY_LENGTH = 16  # of the part of a key that a checkpoint's name has


class Progress(NamedTuple):
    """What a host knows of a task that has begun."""

    logbook: Logbook
    metrics: list[MetricPoint]
    fetches: Sequence[Read]  # the remote data that the host has fetched for it


def first_attempt(task: Task) -> Attempt:
    facts = task.call.facts
    return Attempt(task.key, facts["run_id"], facts["experiment"], this_driver(), time.time())


def holds_files(folder: Path) -> bool:
    return any(files for _, _, files in os.walk(folder))


class Checkpoint:
    """The checkpoint of one task, whether it has begun it or goes on from it."""

    def __init__(self, filer: ResultRecorder, task: Task, outputs: Path, *, is_alone: bool) -> None:
        """`outputs` holds the batch's output folders. A task that `is_alone` may choose another."""
        facts = task.call.facts
        self._attempts, self._saved = Attempts(filer), filer.store.checkpoints
        self._task, self.outputs, self._is_alone = task, outputs, is_alone
        own = f"{task.index}-{task.key[:KEY_LENGTH]}-{outputs.name}"
        self.name = f"{facts['run_id']}/{facts['step_id']}/{own}"
        self.earlier: Attempt | None = None  # all that led to it before this attempt
        self.note = ""  # on a checkpoint that was passed over
        self._noted: Attempt | None = None  # as the store has this attempt

    @property
    def output_dir(self) -> Path:
        return self.outputs / str(self._task.index) / "out"

    def go_on(self, name: str, earlier: Attempt, outputs: Path | None) -> bool:
        """Take an earlier checkpoint. `outputs` is the output_dir of an attempt that was killed."""
        saved, now = self._saved, first_attempt(self._task)
        attempt = replace(earlier, run_id=now.run_id, driver=now.driver, heartbeat=now.heartbeat)
        attempt.earlier_metrics = continued(earlier.earlier_metrics, earlier.metrics)
        attempt.number, attempt.ended, attempt.metrics = earlier.number + 1, False, []
        # The claim comes first, as restoring would replace the files under a quicker run.
        if not saved.claim(name, attempt):
            return False
        if saved.are_copied and outputs is None and saved.restore(name):
            saved.restore(name + OUTPUTS)
        outputs = outputs if outputs and outputs.is_dir() else saved.folder(name + OUTPUTS)
        attempt.stamp, attempt.events, attempt.seen = stamp_of(saved.folder(name), outputs), 0, ""
        if not holds_files(saved.folder(name)):
            saved.discard(name, was_noted=True)
            return False
        saved.note(name, attempt)
        self.name, self.earlier, self._noted = name, attempt, attempt
        self._take_outputs(outputs)
        return True

    def _take_outputs(self, left: Path) -> None:
        """Checkpoints record paths in `output_dir`, so it keeps its first path if that is free."""
        first = self.outputs.with_name(self.name.rpartition("-")[2])
        parked = self._saved.folder(self.name + OUTPUTS)
        if left != parked:
            shutil.rmtree(parked, ignore_errors=True)
            shutil.move(left, parked)
            with suppress(OSError):
                left.parent.rmdir()
                left.parent.parent.rmdir()
        if self._is_alone:
            with suppress(FileExistsError):
                first.mkdir(parents=True)
                self.outputs = first
        if parked.is_dir():
            self.output_dir.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(parked, self.output_dir)

    def all_metrics(self, points: list[MetricPoint]) -> list[MetricPoint]:
        return continued(self.earlier.earlier_metrics, points) if self.earlier else points

    def keep(self, progress: Callable[[], Progress | None]) -> None:
        """Record what has led to the checkpoint so far, and copy it if the store is a bucket."""
        if not holds_files(self._saved.folder(self.name)):
            return
        if self._saved.are_copied:
            for suffix, folder in (("", self._saved.folder(self.name)), (OUTPUTS, self.output_dir)):
                self._saved.sync(self.name + suffix, folder, lambda: self._note(progress()))
        self._note(progress())

    def set_aside(self, progress: Progress | None, *, moves_outputs: bool = True) -> None:
        """Leave it for a later attempt, as the task has ended without a result."""
        if not holds_files(self._saved.folder(self.name)):
            self.discard()
            return
        self.keep(lambda: progress)
        self._note(progress, ended=True)
        if moves_outputs and self.output_dir.is_dir():
            shutil.rmtree(self._saved.folder(self.name + OUTPUTS), ignore_errors=True)
            shutil.move(self.output_dir, self._saved.folder(self.name + OUTPUTS))

    def discard(self) -> None:
        self._saved.discard(self.name, was_noted=self._noted is not None)

    def _note(self, progress: Progress | None, ended: bool = False) -> None:
        before = self.earlier or first_attempt(self._task)
        noted = self._noted or before
        attempt = replace(noted, ended=ended)
        if progress:
            # The stamp comes first, so that the reads cover all that it does.
            stamp = stamp_of(self._saved.folder(self.name), self.output_dir)
            if ended or stamp != noted.stamp:
                task, logbook = self._task, progress.logbook
                report, events = self._attempts.observe(noted, task, logbook, stamp)
                if ended or seen_in(report) != noted.seen:
                    attempt = self._attempts.with_reads(before, task, logbook, report)
                attempt.reads, attempt.events = sorted({*attempt.reads, *progress.fetches}), events
            attempt.stamp, attempt.ended, attempt.metrics = stamp, ended, progress.metrics
        elif not noted.stamp.startswith(stamp_of(self._saved.folder(self.name))):
            attempt.changed = ["an input"]  # nothing tells what led to its latest files
        if attempt != noted or time.time() - noted.heartbeat > HEARTBEAT_SECONDS:
            attempt.heartbeat = time.time()
            self._saved.note(self.name, attempt)
            self._noted = attempt
