"""A task on several nodes has a monitor on each. This is what one of those asks of the others."""

from pathlib import Path
from typing import Protocol

from stepwell.execute.messages import TaskReport
from stepwell.model.records import Result


class Peers(Protocol):
    """Each method waits for the other nodes, and raises `StepwellError` if one has ended."""

    def agree(self, folder: Path, has_earlier: bool) -> bool:
        """Tell whether all go on from their checkpoints. Each then gets the others' files too."""

    def barrier(self, name: str) -> None:
        """Return once the task has come this far on all nodes."""

    def join(self, report: TaskReport, result: Result, changed: list[str]) -> list[str]:
        """Add the other nodes' work to the first one's result, and name what changed meanwhile."""
