"""Tells whether a task has left anything in its process that the next one could see."""

from collections.abc import Sequence

from stepwell.execute.messages import TaskReport
from stepwell.execute.process.interpreter import InterpreterState
from stepwell.fingerprint.code.probe import Getter, MutationProbe
from stepwell.fingerprint.code.reader import CodeFingerprint
from stepwell.fingerprint.code.sources import imported_count
from stepwell.fingerprint.generators import project_modules
from stepwell.libraries import adapter_for
from stepwell.model.values import Value
from stepwell.reuse.kinds import DataLocation, RandomDraw, RandomSeed

HARMLESS_NOTES = (DataLocation.name, RandomSeed.name, RandomDraw.name)


class ContaminationCheck:
    """Compares the process with how it was before its first task, or after a model was loaded.

    Make it from the fingerprint of the function that the tasks call. With `patience`, it looks at
    state of any size for up to so many seconds. `around` is the same code without its loaders.
    """

    def __init__(
        self,
        function: object,
        code: CodeFingerprint,
        around: CodeFingerprint | None,
        patience: float,
    ) -> None:
        self.interpreter = InterpreterState()
        self._code = code
        self.is_blind = code.is_blind  # No item can follow another.
        # Before its loader, an item may call known libraries, as the script's first item would.
        self._sees_start = (
            around is not None
            and not around.is_unwatchable
            and all(adapter_for(name).only_stamps for name in around.stateful)
        )
        self._known_imports = imported_count()
        modules = project_modules()
        self._namespaces = [getattr(function, "__globals__", {}), *map(vars, modules.values())]
        self.accept((), patience)

    def accept(
        self,
        loaded: Sequence[Getter],
        patience: float,
        emptied: Sequence[object] = (),
        filled: Sequence[object] = (),
    ) -> None:
        """Take the present state for the one that tasks must leave, with what has been loaded.

        The caches that are `emptied` between tasks hold some of that, and globals what is `filled`.
        """
        is_useful = self._sees_start or not self.is_blind
        getters = (*self._code.watched, *loaded) if is_useful else None
        self.state = MutationProbe(getters, patience, emptied)
        skipped, watched = [*emptied, *filled], getters and self._code.watched
        self._own = MutationProbe(watched, patience, skipped) if skipped else self.state
        self.caches_grew = False  # A cache has gained an entry whose reads nobody has kept.
        self._names, self._imports = self._count_names(), imported_count()

    def has_changed(self, *, mid_task: bool = False) -> bool:
        """`mid_task` says that a loader begins or ends, before the item's own work."""
        has_new_module = imported_count() != self._known_imports  # Its state isn't watched.
        return has_new_module or self._is_unsettled(mid_task) or self.state()

    def has_prepared(self) -> bool:
        """Tell whether an item has changed what a loader could find. It skips the loaded models."""
        return self._is_unsettled(True) or self._own()

    def is_contaminated_by(self, report: TaskReport, item: Value | None, used_scope: bool) -> bool:
        """`used_scope` says that it logged a metric, or asked for a folder or a URL of its own."""
        # A cache that is filled hides from the next task whatever went into it, and an item's
        # file is declared for that item alone.
        has_read = bool(report.observation and report.observation.has_read)
        has_grown, self.caches_grew = self.state.new_misses() > 0 or self.caches_grew, False
        return (
            (has_grown and (has_read or used_scope or _has_data(item)))
            or report.outcome.status == "failed"
            or not (report.observation and report.observation.shareable)
            or any(kind not in HARMLESS_NOTES for kind, _ in report.noted)
            or report.debugged
            or self.has_changed()
        )

    def _is_unsettled(self, mid_task: bool) -> bool:
        return (
            (self.is_blind and not (mid_task and self._sees_start))
            or imported_count() != self._imports
            or self._count_names() != self._names  # The fingerprint knows no new global.
            or self.interpreter.has_changed(mid_task=mid_task)
        )

    def _count_names(self) -> int:
        return sum([len(each) - ("__warningregistry__" in each) for each in self._namespaces])


def _has_data(item: Value | None) -> bool:
    return item is not None and any(True for _ in item.data())
