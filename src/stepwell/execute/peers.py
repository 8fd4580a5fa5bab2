"""A task on several nodes has a monitor on each. This is what one of those asks of the others."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from stepwell.execute.messages import TaskReport
from stepwell.model.attempts import Attempt
from stepwell.model.reads import Uncheckable
from stepwell.model.records import Result


class Peers(Protocol):
    """Each method waits for the other nodes, and raises `StepwellError` if one has ended."""

    def agree(self, folder: Path, earlier: Attempt | None) -> set[Uncheckable] | None:
        """Give each node the others' checkpoints, and name the outside connections that led there.

        It returns None if they can't all go on.
        """

    def gather(self, report: TaskReport, own: Collection[str]) -> None:
        """Put the others' files beside the first node's `own`, as its value may name a folder."""

    def agrees_on(self, path: str) -> bool:
        """Tell whether several nodes have written the same to a file."""

    def barrier(self, name: str) -> None:
        """Return once the task has come this far on all nodes."""

    def join(self, report: TaskReport, result: Result, changed: list[str]) -> list[str]:
        """Add the other nodes' work to the first one's result, and name what changed meanwhile."""
