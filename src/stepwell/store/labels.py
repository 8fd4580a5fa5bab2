"""Labels that are given after a run has begun lie apart from it, as a numbered series of changes.

So a run's own record has one writer, and the changes of all runs cost a reader one listing.
"""

import getpass
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from stepwell.filesystems.paths import INTERNAL
from stepwell.filesystems.volume import Volume
from stepwell.model.records import LabelChange, RunRecord
from stepwell.store.format import dump_checked, load_checked

_LABELS = f"{INTERNAL}/labels"


class Labels:
    """The changes of labels in a store. Each is written once, so it is read only once too."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._read: dict[str, LabelChange | None] = {}  # A damaged one has None.

    def change(self, run_id: str, labels: Mapping[str, str | None]) -> None:
        """Record a change after all that are there, whatever the machines' clocks say."""
        user = ""
        with suppress(KeyError, OSError):  # A container's user may have no name.
            user = getpass.getuser()
        record = dump_checked(LabelChange(run_id, time.time(), user, dict(labels)))
        number = int(max(self._names(), default=0)) + 1
        while self._volume.create(f"{_LABELS}/{number:09}", record) != record:
            number += 1

    def history(self, run_id: str) -> list[LabelChange]:
        """List the changes of a run's labels, oldest first."""
        return [each for each in self._all().values() if each and each.run_id == run_id]

    def apply(self, runs: Iterable[RunRecord | None]) -> None:
        """Give records the labels that their runs have now."""
        by_id = {run.id: run for run in runs if run}
        for change in self._all().values() if by_id else ():
            if change and (run := by_id.get(change.run_id)):
                labels = (run.labels | change.labels).items()
                run.labels = {key: text for key, text in labels if text is not None}

    def damaged(self) -> list[str]:
        """Give the keys of the changes that can't be read."""
        return [f"{_LABELS}/{name}" for name, change in self._all().items() if change is None]

    def _names(self) -> list[str]:
        return sorted(filter(str.isdecimal, self._volume.children(_LABELS)))

    def _all(self) -> dict[str, LabelChange | None]:
        names = self._names()
        new = [name for name in names if name not in self._read]
        found = self._volume.get_many([f"{_LABELS}/{name}" for name in new])
        self._read.update(zip(new, (load_checked(e, LabelChange) for e in found), strict=True))
        return {name: self._read[name] for name in names}
