"""Learning the secrets that a task loads, in time to blank them in all that is kept of it."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from stepwell.execute.failures import storable_text
from stepwell.execute.messages import TaskReport
from stepwell.loading.secret_arguments import note_arguments
from stepwell.model import secrecy
from stepwell.model.records import MetricPoint
from stepwell.observe.hooks.journal import Journal, Op
from stepwell.reuse.tasks import Task

# A folder of thousands of YAML files holds data, which mustn't crowd out the settings elsewhere.
_MOST_FILES = 200
_MOST_IN_FOLDER = 30


class Blanker:
    """It serves one batch, and looks for secrets only when there is text to keep."""

    def __init__(self, secrets: list[str], tasks: Sequence[Task]) -> None:
        self._secrets = secrets
        self._tasks = tasks[:1]
        self._journal_path: Path | None = None
        self._journal: Journal | None = None
        self._files: set[str] = set()
        self._folders: Counter[tuple[str, str]] = Counter()

    def follow(self, journal: Path) -> None:
        """The observer notes each file there before the task gets to read it."""
        self._journal_path = journal

    def close(self) -> None:
        if self._journal:
            self._journal.close()
        self._journal = self._journal_path = None

    def log(self, text: bytes) -> bytes:
        if not text:
            return text
        self._catch_up()
        return secrecy.blank_bytes(text, self._secrets)

    def report(self, report: TaskReport) -> None:
        """Blank its skip reason and its metrics. A failure is blanked as it is stored."""
        if report.failure or report.skip_reason:
            self._catch_up()
            report.skip_reason = storable_text(report.skip_reason, self._secrets)
        report.metrics = self.metrics(report.metrics)

    def metrics(self, points: list[MetricPoint]) -> list[MetricPoint]:
        if not points:
            return points
        self._catch_up()
        return blank_metrics(points, self._secrets)

    def _catch_up(self) -> None:
        for task in self._tasks:
            note_arguments(task.call.fixed)
        self._tasks = ()
        if not self._journal and self._journal_path and os.path.exists(self._journal_path):
            self._journal = Journal(str(self._journal_path), private=True)
        for op, path, _ in self._journal.news() if self._journal else ():
            is_new = op == Op.READ and len(self._files) < _MOST_FILES and path not in self._files
            if is_new and (path.endswith(".json") or secrecy.may_hold_settings(path)):
                place = os.path.dirname(path), os.path.splitext(path)[1]
                if self._folders[place] < _MOST_IN_FOLDER:
                    self._folders[place] += 1
                    self._files.add(path)
                    secrecy.note_file(path)


def blank_metrics(points: list[MetricPoint], secrets: list[str]) -> list[MetricPoint]:
    names = {name: secrecy.blank_name(name, secrets) for name in {point[0] for point in points}}
    return [
        (names[name], secrecy.blank(value, secrets, name) if type(value) is str else value, at)
        for name, value, at in points
    ]
