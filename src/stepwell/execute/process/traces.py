"""Whether a task has left anything in its process that the next one could see."""

from stepwell.execute.messages import TaskReport
from stepwell.execute.process.ambience import InterpreterState
from stepwell.fingerprint.code.reader import CodePrint
from stepwell.fingerprint.code.sources import imported_count
from stepwell.fingerprint.generators import project_modules
from stepwell.model.values import Value


class ContaminationCheck:
    """Make it before the first task, from the print of the function that the tasks call."""

    def __init__(self, function: object, code: CodePrint) -> None:
        self._state = code.mutation_probe()
        self.ambience = InterpreterState()
        self._imports = imported_count()
        modules = project_modules()
        self._namespaces = [getattr(function, "__globals__", {}), *map(vars, modules.values())]
        self._names = self._count_names()

    def are_left_by(self, report: TaskReport, item: Value | None, used_scope: bool) -> bool:
        """`used_scope` says that it logged a metric, or asked for a folder or a URL of its own."""
        # A cache that is filled hides from the next task whatever went into it, and an item's
        # file is declared for that item alone.
        return (
            (self._state.caches_grew() and (used_scope or _has_data(item)))
            or report.outcome == "failed"
            or not (report.observation and report.observation.shareable)
            or any(kind not in ("url", "seed", "stream") for kind, _ in report.noted)
            or report.debugged
            or imported_count() != self._imports  # the print doesn't know a new module's state
            or self._state()
            or self.ambience.has_changed()
            or self._count_names() != self._names  # nor a global that didn't exist
        )

    def _count_names(self) -> int:
        return sum([len(each) - ("__warningregistry__" in each) for each in self._namespaces])


def _has_data(item: Value | None) -> bool:
    return item is not None and any(True for _ in item.data())
