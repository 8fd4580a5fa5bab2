"""A run that a platform drives: each task writes its part, and says how it fares."""

import time
from collections.abc import Sequence

from stepwell.filesystems.volume import Volume
from stepwell.model.records import RunRecord, RunStatus, TaskRecord
from stepwell.store.journals import Journal
from stepwell.store.liveness import is_alive, this_driver
from stepwell.store.sealing import seal, unseal

# Between two tasks nothing is alive, and the next may wait for hours in the platform's queue.
_QUEUE_SECONDS = 24 * 3600
_TASK = "task-"


class TaskJournal(Journal):
    """Writes one task's part of a run that has no driver, beside the other tasks."""

    def __init__(self, volume: Volume, folder: str, run: RunRecord, name: str) -> None:
        self._name = name
        self.task = TaskRecord("running", 0, this_driver())
        super().__init__(volume, folder, run)

    def key(self, name: str) -> str:
        """For what tasks leave each other, which goes when the run does."""
        return f"{self._folder}/{name}"

    def end_run(self) -> None:
        super()._write_run()

    def _begin(self, was_cancelled: bool) -> None:
        self.was_cancelled = was_cancelled
        # Its lines follow those of every task that had ended, whatever the machines' clocks say.
        self._turn = self._segment

    def _is_asked_to_cancel(self) -> bool:
        """An exit step that starts after the request still runs."""
        return not self.was_cancelled and super()._is_asked_to_cancel()

    def _segment_key(self) -> str:
        return self.key(f"steps-{self._turn:06}-{self._name}-{self._segment:06}.jsonl")

    def _write_run(self) -> None:
        self.task.heartbeat = self.run.heartbeat = time.time()
        self._volume.put(self.key(f"{_TASK}{self._name}.json"), seal(self.task))


def read_tasks(volume: Volume, folder: str, names: Sequence[str]) -> list[TaskRecord]:
    found = volume.get_many([f"{folder}/{name}" for name in names if name.startswith(_TASK)])
    return [task for data in found if (task := unseal(data, TaskRecord))]


def status_so_far(tasks: Sequence[TaskRecord], heard: float, cancelled: bool) -> RunStatus:
    """Until a task has ended the run. One that starts later makes it `running` again."""
    if any(task.status == "running" and is_alive(task) for task in tasks):
        return "running"
    statuses = {task.status for task in tasks}
    if cancelled or "cancelled" in statuses:
        return "cancelled"
    if "failed" in statuses:
        return "failed"  # a platform may start nothing more after a failure
    is_lost = "running" in statuses or abs(time.time() - heard) > _QUEUE_SECONDS
    return "interrupted" if is_lost else "running"
