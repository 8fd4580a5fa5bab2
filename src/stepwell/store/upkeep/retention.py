"""Which runs and results `gc` drops. It decides from a census, and touches nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from stepwell.store.liveness import is_ahead
from stepwell.store.upkeep.census import ResultEntry, RunEntry


class Remains(NamedTuple):
    """Folders of unfinished work. They go by their own age, as they may outlive their run."""

    kind: Literal["checkpoint", "leftover"]
    keys: list[str]
    size: int
    moment: float
    owners: Sequence[RunEntry]  # the runs that may need it
    is_waste: bool = False


class Policy(NamedTuple):
    cutoff: float | None = None  # drop what is older
    max_size: int | None = None
    keep_labels: Sequence[tuple[str, str | None]] = ()  # without a value, any will do

    def protects(self, run: RunEntry) -> bool:
        if run.record is None:  # it is damaged, and may have had any label
            return bool(self.keep_labels)
        labels = run.record.labels
        return any(
            key in labels and value in (None, labels[key]) for key, value in self.keep_labels
        )


def usage(result: ResultEntry) -> tuple[str, str]:
    """Runs keep a key's newest result by its key, and an earlier one only if they used it."""
    return result.key, result.run_id if result.is_variant else ""


def usages(runs: Iterable[RunEntry]) -> Counter[tuple[str, str]]:
    return Counter(each for run in runs for used in run.results for each in (used, (used[0], "")))


def ended(run: RunEntry) -> float:
    return (run.record.finished or run.record.heartbeat) if run.record else 0


class Selection:
    """`release` gives the bytes that go with a run's own files, such as its step folders."""

    def __init__(
        self,
        runs: list[RunEntry],
        results: list[ResultEntry],
        sizes: Mapping[str, int],
        release: Callable[[RunEntry], int],
    ) -> None:
        self.runs: list[RunEntry] = []
        self.results: list[ResultEntry] = []
        self.freed: set[str] = set()  # objects that only those needed
        self.remains: list[Remains] = []
        self.bytes = 0  # that all of those free
        self._all_runs, self._sizes, self._release_files = runs, sizes, release
        self._users = usages(runs)
        self._results: dict[tuple[str, str], list[ResultEntry]] = defaultdict(list)
        for result in results:
            self._results[usage(result)].append(result)
        self._holders = Counter(d for each in results for d in each.objects)
        self._holders.update(d for run in runs for d in run.objects | run.extras)
        self.orphans = sizes.keys() - self._holders.keys()

    def apply(
        self, policy: Policy, active: set[str], remains: Sequence[Remains], size: int
    ) -> None:
        """Drop by age, and then oldest first until a store of that size fits.

        `active` runs and their results stay.
        """

        def is_spared(run: RunEntry) -> bool:
            return policy.protects(run) or bool(run.record and run.record.id in active)

        candidates: list[tuple[float, RunEntry | Remains | tuple[str, str]]] = [
            (ended(run), run) for run in self._all_runs if not is_spared(run)
        ]
        for each in remains:
            if each.is_waste:
                self._drop_remains(each)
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
            elif isinstance(candidate, Remains):
                self._drop_remains(candidate)
            else:
                self._drop_results(candidate)
        self._drop_results(("", ""))  # records that are damaged

    def _drop_remains(self, remains: Remains) -> None:
        self.remains.append(remains)
        self.bytes += remains.size

    def _drop_run(self, run: RunEntry, active: set[str]) -> None:
        self.runs.append(run)
        self.bytes += self._release_files(run)
        self._release(run.objects | run.extras)
        released = usages([run])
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
