"""Whether a task has left anything in its process that the next one could see."""

from stepwell.fingerprint.code.reader import CodePrint
from stepwell.fingerprint.code.sources import imported_count
from stepwell.fingerprint.settings import options_probe
from stepwell.worker.messages import TaskReport


class Traces:
    """Make it before the first task, from the print of the function that the tasks call."""

    def __init__(self, code: CodePrint) -> None:
        self._state = code.mutation_probe()
        self._options_changed = options_probe()
        self._imports = imported_count()

    def are_left_by(self, report: TaskReport, used_scope: bool) -> bool:
        """`used_scope` says that it logged a metric, or asked for a folder or a URL of its own."""
        # A cache that is filled hides from the next task whatever went into it.
        return (
            self._state.caches_grew() & used_scope
            or report.outcome == "failed"
            or not (report.observation and report.observation.shareable)
            or any(kind != "url" for kind, _ in report.noted)
            or report.debugged
            or imported_count() != self._imports  # the print doesn't know a new module's state
            or self._state()
            or self._options_changed()
        )
