"""A census lists everything in a store and what refers to what, for `gc` and `verify`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from stepwell.filesystems.folder import PARTIAL_SUFFIX
from stepwell.filesystems.paths import INTERNAL
from stepwell.model.errors import DamagedError
from stepwell.model.records import Provenance, Result, RunRecord, Snapshot, StepRecord
from stepwell.model.values import MANIFEST, Value
from stepwell.store.format import load_checked
from stepwell.store.journals import RUN_FILE, SEGMENT_SUFFIX, ResultName, read_segment, run_id_of
from stepwell.store.snapshots import read_snapshot
from stepwell.store.store import Store
from stepwell.store.values import objects_of

_PAGE = 500


@dataclass
class RunEntry:
    """A run as a census sees it, with all that its journal refers to."""

    folder: str  # Its journal lies here.
    record: RunRecord | None = None  # It is None if `run.json` is damaged.
    step_folders: set[str] = field(default_factory=set)
    maps: dict[str, StepRecord] = field(default_factory=dict)  # They go by their folders.
    objects: set[str] = field(default_factory=set)
    # These are kept too, but may be missing: earlier code, and files that no record lists.
    extras: set[str] = field(default_factory=set)
    results: set[ResultName] = field(default_factory=set)
    damaged: list[str] = field(default_factory=list)  # These files of its journal are damaged.

    @property
    def id(self) -> str:
        return run_id_of(self.folder)

    @property
    def ended(self) -> float:
        """The time of its end, or else of its last heartbeat."""
        return (self.record.finished or self.record.heartbeat) if self.record else 0


@dataclass
class ResultEntry:
    """A stored result as a census sees it, with the objects that it refers to."""

    name: str  # The record lies here in the volume.
    size: int
    key: str = ""  # It is empty if the record is damaged.
    run_id: str = ""
    finished: float = 0
    objects: frozenset[str] = frozenset()

    @property
    def is_variant(self) -> bool:
        return "/variants/" in self.name


def _objects_of(value: Value, store: Store) -> set[str]:
    """Collect the objects of a value, with those that its manifests list."""
    found = set(objects_of(value))
    for manifest in {p.object: p for p in value.walk() if p.codec == MANIFEST}.values():
        with suppress(DamagedError):
            found |= _objects_of(store.values.expanded(manifest), store)
    return found


def _objects_of_result(result: Result, store: Store) -> frozenset[str]:
    kept = [file for file in result.written if not file.path.startswith(("/", "../"))]
    files = {file.digest for file in (*result.outputs, *kept) if file.digest}
    values = (_objects_of(value, store) for value in (result.value, result.log) if value)
    return frozenset({result.code, *files, *(digest for each in values for digest in each)})


class Census:
    """Reads all the records of a store. Each call looks afresh, as runs may be at work."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._volume = store.volume
        self.leftovers: dict[str, int] = {}  # It has met half-written files of these sizes.
        self._snapshots: dict[str, set[str]] = {}

    def area(self, name: str) -> dict[str, int]:
        """Return the sizes of the keys in one of the store's folders, but for half-written ones."""
        found = self._volume.walk(f"{INTERNAL}/{name}")
        partial = {key: size for key, size in found.items() if key.endswith(PARTIAL_SUFFIX)}
        self.leftovers |= partial
        return {key: size for key, size in found.items() if key not in partial}

    def results(self, keys: dict[str, int] | None = None) -> list[ResultEntry]:
        """Read the results at these keys, or else all the results and variants."""
        if keys is None:
            keys = self.area("results") | self.area("variants")
        entries = []
        for name, data in self.contents([key for key in keys if "/shapes/" not in key]):
            entry = ResultEntry(name, len(data))
            if (result := load_checked(data, Result)) and f"/{result.key}" in name:
                entry.key, entry.run_id, entry.finished = result.key, result.run_id, result.finished
                entry.objects = _objects_of_result(result, self._store)
            entries.append(entry)
        return entries

    def runs(self) -> list[RunEntry]:
        """Read all runs, oldest first."""
        runs: dict[str, RunEntry] = {}
        for name, data in self.contents(sorted(self.area("journals"))):
            folder, _, leaf = name.rpartition("/")
            run = runs.setdefault(folder, RunEntry(folder))
            if leaf == RUN_FILE:
                run.record = load_checked(data, RunRecord)
                self._add_value(run, run.record.result if run.record else None)
                if run.record and run.record.provenance:
                    run.objects.update(self._code_of(run.record.provenance))
            elif leaf.endswith(SEGMENT_SUFFIX):
                steps, is_damaged = read_segment(data)
                run.damaged += [name] if is_damaged else []
                for step in steps:
                    self._add_step(run, step)
        folders = self._store.folders
        for run in runs.values():
            # No result names the files of an item that failed, or whose result was replaced.
            for folder, step in run.maps.items():
                files = folders.item_files(folder, folders.items(step))
                run.extras.update(file.object for file in files.values())
            if run.record is None:
                run.damaged.append(f"{run.folder}/{RUN_FILE}")
            else:
                with suppress(DamagedError):  # Another `gc` has just dropped it.
                    run.record = self._store.journals.with_true_status(run.record)
        self._store.journals.labels.apply(run.record for run in runs.values())
        return list(runs.values())

    def _code_of(self, provenance: Provenance) -> set[str]:
        """Collect the objects that hold a run's code. Most runs share them with others."""
        if (digest := provenance.snapshot) not in self._snapshots:
            files = read_snapshot(self._store, provenance) or Snapshot()
            self._snapshots[digest] = {digest, *(file.digest for file in files.files)}
        return (self._snapshots[digest] | {provenance.classes}) - {""}

    def _add_step(self, run: RunEntry, step: StepRecord) -> None:
        run.step_folders.add(step.folder)
        run.objects.update(file.digest for file in step.files if file.digest)
        run.extras.update(d for each in step.reasons for d in (each.before, each.after) if d)
        run.extras.update(file.digest for file in self._store.journals.written(step))
        if step.items is not None:
            run.maps[step.folder] = step
        for value in (step.value, step.results, step.series, step.written):
            self._add_value(run, value)
        run.results.update(self._store.journals.result_names(step))

    def _add_value(self, run: RunEntry, value: Value | None) -> None:
        if value:
            run.objects.update(_objects_of(value, self._store))

    def contents(self, keys: list[str]) -> Iterator[tuple[str, bytes]]:
        """Yield each of these keys that still exists, with its content."""
        for start in range(0, len(keys), _PAGE):
            page = keys[start : start + _PAGE]
            found = zip(page, self._volume.get_many(page), strict=True)
            yield from ((key, data) for key, data in found if data is not None)
