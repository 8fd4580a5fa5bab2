"""This module has moved: use `stepwell.model.tasks.TaskOutcome`."""

from typing import Any

from stepwell.execute.monitor.results import TaskOutcome


def filed_from(done: Any, task: Any, store: object) -> TaskOutcome:  # moved
    return TaskOutcome(task, done)
