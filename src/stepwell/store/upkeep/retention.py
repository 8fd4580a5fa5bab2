"""This module chooses the runs, results and unfinished work that `gc` drops. It removes nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from stepwell.filesystems.paths import INTERNAL
from stepwell.model.attempts import Attempt
from stepwell.store.checkpoints import CHECKPOINTS
from stepwell.store.liveness import has_died, has_ended, is_ahead
from stepwell.store.store import Store
from stepwell.store.upkeep.census import ResultEntry, RunEntry
from stepwell.store.upkeep.space import Space, changed_at, total

ABANDONED_SECONDS = 24 * 3600
LOCAL = f"{INTERNAL}/local"
_UNHEARD_SECONDS = 600  # A run may have written for this long after its last heartbeat.


class WorkFolders(NamedTuple):
    """Folders of unfinished work: the checkpoints that one run began, or a scratch folder.

    They go by their own age, as they may outlive their run.
    """

    kind: Literal["checkpoint", "leftover"]
    keys: list[str]
    size: int
    moment: float  # Something last used them at this time.
    owners: Sequence[RunEntry]  # These runs may need them.
    is_waste: bool = False  # Nobody can need them, so they go under any policy.


class RetentionPolicy(NamedTuple):
    """What the user has asked `gc` to drop and to spare."""

    cutoff: float | None = None  # What ended before this time is dropped.
    max_size: int | None = None  # The oldest things are dropped until the store is this small.
    # Runs with one of these labels are spared. Where the value is None, any will do.
    keep_labels: Sequence[tuple[str, str | None]] = ()

    def protects(self, run: RunEntry) -> bool:
        if run.record is None:  # It is damaged, and may have had any label.
            return bool(self.keep_labels)
        labels = run.record.labels
        return any(
            key in labels and value in (None, labels[key]) for key, value in self.keep_labels
        )


def retention_key(result: ResultEntry) -> tuple[str, str]:
    """Return the name under which runs keep a result alive.

    A key's newest result is kept by any run with that key, and a variant only by those that used
    it.
    """
    return result.key, result.run_id if result.is_variant else ""


def count_users(runs: Iterable[RunEntry]) -> Counter[tuple[str, str]]:
    """Count how many of these runs keep each `retention_key` alive."""
    return Counter(each for run in runs for used in run.results for each in (used, (used[0], "")))


class RemovalPlan:
    """What one `gc` will drop. It counts references, so an object goes with its last user.

    `sizes` has the size of each object. `release` gives the bytes that go with a run's own files,
    such as its step folders.
    """

    def __init__(
        self,
        runs: list[RunEntry],
        results: list[ResultEntry],
        sizes: Mapping[str, int],
        release: Callable[[RunEntry], int],
    ) -> None:
        self.runs: list[RunEntry] = []
        self.results: list[ResultEntry] = []
        self.freed: set[str] = set()  # Only the dropped runs and results needed these objects.
        self.work_folders: list[WorkFolders] = []
        self.bytes = 0  # Dropping all of that frees this much.
        self._all_runs, self._sizes, self._release_files = runs, sizes, release
        self._users = count_users(runs)
        self._results: dict[tuple[str, str], list[ResultEntry]] = defaultdict(list)
        for result in results:
            self._results[retention_key(result)].append(result)
        self._holders = Counter(d for each in results for d in each.objects)
        self._holders.update(d for run in runs for d in run.objects | run.extras)
        self.orphans = sizes.keys() - self._holders.keys()  # Nothing refers to these objects.

    def apply(
        self,
        policy: RetentionPolicy,
        active: set[str],
        work_folders: Sequence[WorkFolders],
        size: int,
    ) -> None:
        """Drop by age, and then oldest first until a store of that size fits.

        `active` runs and their results stay.
        """

        def is_spared(run: RunEntry) -> bool:
            return policy.protects(run) or bool(run.record and run.record.id in active)

        candidates: list[tuple[float, RunEntry | WorkFolders | tuple[str, str]]] = [
            (run.ended, run) for run in self._all_runs if not is_spared(run)
        ]
        for each in work_folders:
            if each.is_waste:
                self._drop_folders(each)
            elif not any(map(is_spared, each.owners)):
                candidates.append((each.moment, each))
        for used, results in self._results.items():
            if not self._users[used] and not any(each.run_id in active for each in results):
                candidates.append((max(each.finished for each in results), used))
        # What is dated in the future would else outlast all that is newer.
        candidates.sort(key=lambda pair: (not is_ahead(pair[0]), pair[0]))
        for moment, candidate in candidates:
            too_old = policy.cutoff is not None and moment < policy.cutoff
            if not too_old and (policy.max_size is None or size - self.bytes <= policy.max_size):
                continue
            if isinstance(candidate, RunEntry):
                self._drop_run(candidate, active)
            elif isinstance(candidate, WorkFolders):
                self._drop_folders(candidate)
            else:
                self._drop_results(candidate)
        self._drop_results(("", ""))  # Damaged records have no key.

    def _drop_folders(self, folders: WorkFolders) -> None:
        self.work_folders.append(folders)
        self.bytes += folders.size

    def _drop_run(self, run: RunEntry, active: set[str]) -> None:
        self.runs.append(run)
        self.bytes += self._release_files(run)
        self._release(run.objects | run.extras)
        released = count_users([run])
        self._users.subtract(released)
        for used in released:
            is_in_use = any(each.run_id in active for each in self._results.get(used, ()))
            if not self._users[used] and not is_in_use:
                self._drop_results(used)

    def _drop_results(self, used: tuple[str, str]) -> None:
        for result in self._results.pop(used, ()):
            self.results.append(result)
            self.bytes += result.size
            self._release(result.objects)

    def _release(self, objects: Iterable[str]) -> None:
        for digest in objects:
            self._holders[digest] -= 1
            if not self._holders[digest] and digest in self._sizes:
                self.freed.add(digest)
                self.bytes += self._sizes[digest]


def find_checkpoints(store: Store, space: Space, runs: Sequence[RunEntry]) -> Iterator[WorkFolders]:
    """Yield the checkpoints, grouped by the run that began them. Later runs may own them too."""
    by_id = {run.id: run for run in runs}
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    for name in store.checkpoints.names():
        if attempt := store.checkpoints.attempt(name):
            attempts[name.partition("/")[0]].append(attempt)
    areas = [CHECKPOINTS, *([f"{LOCAL}/checkpoints"] if store.folder else [])]
    for first in sorted({name for area in areas for name in store.volume.children(area)}):
        keys = [f"{area}/{first}" for area in areas]
        if not any(map(space.is_behind_link, keys)) and (files := space.files(keys)):
            ids = {first, *(attempt.run_id for attempt in attempts[first])}
            owners = [by_id[each] for each in ids if each in by_id]
            moments = [*(f.changed for f in files), *(each.heartbeat for each in attempts[first])]
            moment = max([*moments, *(run.ended for run in owners)])
            yield WorkFolders("checkpoint", keys, total(files), moment, owners)


def find_scratch_folders(
    store: Store, space: Space, runs: Sequence[RunEntry]
) -> Iterator[WorkFolders]:
    """Yield the scratch and output folders on this machine, but for those of a live process.

    An interrupted run's may hold its steps' only output, so they belong to that run.
    """
    for area in ("scratch", "outputs") if store.folder else ():
        for name in store.volume.children(f"{LOCAL}/{area}"):
            key = f"{LOCAL}/{area}/{name}"
            made, is_dead = changed_at(store.volume.url(key)), has_ended(name)
            is_old = abs(time.time() - made) > ABANDONED_SECONDS
            is_idle = is_old if is_dead is None else is_dead
            if space.is_behind_link(key) or (area == "scratch" and not is_idle):
                continue
            files = space.files([key])
            owners = [run for run in runs if _was_interrupted_at(run, made)]
            moment = max([made, *(file.changed for file in files), *(run.ended for run in owners)])
            yield WorkFolders(
                "leftover", [key], total(files), moment, owners, is_idle and not owners
            )


def _was_interrupted_at(run: RunEntry, moment: float) -> bool:
    if run.record is None or not has_died(run.record):
        return False
    return run.record.started - _UNHEARD_SECONDS <= moment <= run.ended + _UNHEARD_SECONDS
