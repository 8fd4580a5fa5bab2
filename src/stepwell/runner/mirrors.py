"""A run is copied to a tracker for each section of the config that names one."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Protocol

from stepwell.config.settings import Settings
from stepwell.filesystems.paths import INTERNAL
from stepwell.model.records import RunRecord, StepRecord
from stepwell.reports.progress import Progress
from stepwell.store.store import Store


class Mirror(Protocol):
    """A mirror keeps the copy of one run. It reports its faults as warnings, and never raises."""

    def step(self, step: StepRecord) -> None:
        """Take a step's new record without waiting, as the driver's loop calls this."""

    def close(self) -> None:
        """Take the run's record as final, and return once the copy is whole or is given up."""


class Tracker(Protocol):
    """A tracker is a section of the config that runs are copied to. It is false if it is off."""

    def check(self) -> None:
        """Raise UsageError for what this installation lacks. It touches nothing."""

    def mirror(self, root: Path, store: Store, run: RunRecord, progress: Progress) -> Mirror: ...


def _trackers(settings: Settings) -> list[Tracker]:
    if settings.store.endswith(f"/{INTERNAL}/doctor"):  # Its runs are nobody's experiment.
        return []
    return [each for each in settings.sections.values() if hasattr(each, "mirror") and each]


def check_mirrors(settings: Settings) -> None:
    for tracker in _trackers(settings):
        tracker.check()


@contextmanager
def opened_mirrors(
    settings: Settings, store: Store, run: RunRecord, progress: Progress
) -> Iterator[list[Mirror]]:
    """Give a run's mirrors. They may start threads, so the fork server has to be made first."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(tracker.mirror(settings.root, store, run, progress)))
            for tracker in _trackers(settings)
        ]


def mirror_finished(settings: Settings, store: Store, run: RunRecord, progress: Progress) -> None:
    """Copy a run that has ended from its journal. Doing so again adds nothing."""
    with opened_mirrors(settings, store, run, progress) as mirrors:
        for mirror in mirrors:
            for step in store.journals.steps(run):
                mirror.step(step)
