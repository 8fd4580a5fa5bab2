"""Looking after the work of a batch's tasks until each has a result."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stepwell.execute.logbook import logbook_in
from stepwell.execute.messages import TaskReport
from stepwell.execute.monitor.checkpoint import Checkpoint, Progress
from stepwell.execute.monitor.remains import metrics_in, stored_files
from stepwell.execute.monitor.results import TaskOutcome
from stepwell.execute.monitor.ticker import Ticker
from stepwell.model.attempts import Remains
from stepwell.model.errors import StepwellError
from stepwell.model.reads import Read
from stepwell.reuse.tasks import Task
from stepwell.store.store import Store


class UnfinishedWork:
    """The checkpoints, outputs and metrics of the tasks that have no result yet."""

    def __init__(self, store: Store, say: Callable[[Task, str], None]) -> None:
        self._store = store
        self._say = say
        self.checkpoints: dict[int, Checkpoint] = {}  # by task
        self.is_stranded = False  # some outputs couldn't be stored, so their folder must stay
        self._folder: Path | None = None
        self._fetches: Mapping[int, Sequence[Read]] = {}
        self._ticker: Ticker | None = None
        self._lock = threading.Lock()

    def follow(self, folder: Path, fetches: Mapping[int, Sequence[Read]]) -> None:
        """`folder` is the task process's, and `fetches` has the remote data that each task got."""
        self._folder, self._fetches = folder, fetches

    def keep_saving(self) -> None:
        """Call this once a task has run for a while."""
        self._ticker = self._ticker or Ticker(self._save)

    def add_earlier(self, report: TaskReport) -> None:
        """Make the report cover the attempts that the task has gone on from."""
        checkpoint = self.checkpoints[report.index]
        report.metrics = checkpoint.all_metrics(report.metrics)
        if earlier := checkpoint.earlier:
            report.earlier = replace(earlier, reads=[*earlier.reads, *earlier.altered])

    def settle(self, filed: TaskOutcome) -> None:
        report = filed.report
        checkpoint = self.checkpoints[report.index]
        if checkpoint.note:
            filed.notes = [checkpoint.note, *filed.notes]
        if report.outcome == "failed":
            remains = self.salvage(filed.task)
            report.metrics, report.outputs = report.metrics or remains.metrics, remains.outputs
        elif report.used_checkpoint or checkpoint.earlier:
            with self._lock, suppress(StepwellError):
                self.checkpoints.pop(report.index).discard()

    def salvage(self, task: Task) -> Remains:
        """Store what a task has left that has ended without a result."""
        with self._lock:
            checkpoint = self.checkpoints.pop(task.index)
        progress = self._progress(checkpoint)
        remains = Remains(task.index, checkpoint.all_metrics(progress.metrics if progress else []))
        try:
            remains.outputs = stored_files(self._store, checkpoint.output_dir)
        except (StepwellError, OSError) as error:
            self.is_stranded = True
            self._say(task, f"Its files stay in {checkpoint.output_dir}: {error}")
        try:
            checkpoint.set_aside(progress, moves_outputs=not self.is_stranded)
        except (StepwellError, OSError) as error:
            self._say(task, f"Its checkpoint can't be kept for the next attempt: {error}")
        return remains

    def close(self) -> None:
        """Give back the checkpoints of the tasks that never began."""
        if self._ticker:
            self._ticker.close()
        for checkpoint in self.checkpoints.values():
            if checkpoint.earlier:
                with suppress(StepwellError, OSError):
                    checkpoint.set_aside(None)

    def _save(self) -> None:
        logbook = self._folder and logbook_in(self._folder)
        with self._lock:
            if logbook and (checkpoint := self.checkpoints.get(logbook.index)):
                checkpoint.keep(lambda: self._progress(checkpoint))

    def _progress(self, checkpoint: Checkpoint) -> Progress | None:
        logbook = self._folder and logbook_in(self._folder)
        if not logbook or logbook.checkpoint != checkpoint.name:
            return None
        return Progress(logbook, metrics_in(logbook), list(self._fetches.get(logbook.index, ())))
