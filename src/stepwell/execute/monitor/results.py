"""This module has moved: use `stepwell.model.tasks.TaskOutcome`."""

from typing import Any


class TaskOutcome:  # moved
    def __init__(self, task: Any, outcome: Any) -> None:
        self.task, self.outcome_, self.report, self.outcome = task, outcome, self, outcome.status
        self.reasons: Any = outcome.reasons

    def __getattr__(self, name: str) -> Any:
        return getattr(self.outcome_, name)
