"""`gc`: removing what nothing refers to, and the runs and results that a policy drops."""

import os
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from stepwell.model import serial
from stepwell.model.errors import StorageError
from stepwell.store.journals import run_id_of
from stepwell.store.liveness import is_ahead, process_mark
from stepwell.store.store import INTERNAL, Store
from stepwell.store.upkeep.census import Census, RunEntry
from stepwell.store.upkeep.exports import unneeded_code
from stepwell.store.upkeep.job_folders import abandoned_job_folders, remove_job_folders
from stepwell.store.upkeep.kept import Kept, explain
from stepwell.store.upkeep.leftovers import ABANDONED_SECONDS, remove_leftovers
from stepwell.store.upkeep.retention import Policy, Remains, Selection, ended, usage, usages
from stepwell.store.upkeep.space import Space, Usage, total
from stepwell.store.upkeep.unfinished import LOCAL, checkpoints, working_folders

_WITNESSES = "runs.json"
_COPIES = f"{INTERNAL}/copies"
_DOCTORS_STORE = f"{INTERNAL}/doctor"


@dataclass
class Collected:
    runs: list[str] = field(default_factory=list)
    results: int = 0
    objects: int = 0
    checkpoints: int = 0
    leftovers: int = 0
    bytes: int = 0
    waits_for: list[str] = field(default_factory=list)  # runs after whose end more can go
    driverless: list[str] = field(default_factory=list)  # those of them that only have jobs left
    ahead: list[str] = field(default_factory=list)  # kept runs that are dated in the future
    size: int | None = None  # of what is left, if a size was asked for
    kept: list[Kept] = field(default_factory=list)  # if that is still too large
    linked: list[str] = field(default_factory=list)  # folders that were left, as a link leads there
    unreadable: list[str] = field(default_factory=list)


def _step_folders(run: RunEntry) -> list[str]:
    """Only those that can be the run's own, since what a journal names is about to be deleted."""
    run_id = run_id_of(run.folder)
    return [f for f in run.step_folders if run_id in f and not {"", ".."} & set(f.split("/"))]


def _first_run(checkpoints: Remains) -> str:
    return checkpoints.keys[0].rpartition("/")[2]


class Collector:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._volume = store.volume
        self._trash = store.trash
        self._space = Space(store.volume)
        self._files: dict[str, list[Usage]] = {}
        self._names: Counter[object] = Counter()  # that each linked file has in the kept runs

    def collect(self, policy: Policy, *, dry: bool) -> Collected:
        probes = self._collect_probes(dry)
        report = self._collect(policy, dry)
        folders = abandoned_job_folders()
        report.leftovers += len(probes.runs) + len(folders)
        report.bytes += probes.bytes
        remove_job_folders([] if dry else folders)
        return report

    def _collect_probes(self, dry: bool) -> Collected:
        """Nothing refers to a run of `stepwell doctor` once it has ended."""
        marker = f"{_DOCTORS_STORE}/{INTERNAL}/format.json"
        if self._volume.get(marker) is None or self._space.is_behind_link(marker):
            return Collected()
        with closing(Store(self._volume.url(_DOCTORS_STORE), Path("/"), create=False)) as store:
            return Collector(store)._collect(Policy(cutoff=time.time()), dry)

    def _collect(self, policy: Policy, dry: bool) -> Collected:
        store, census, space = self._store, Census(self._store), self._space
        # What is referred to is listed first, so nothing that is written meanwhile looks unused.
        objects = {key.rpartition("/")[2]: n for key, n in self._area(census, "objects").items()}
        results = [replace(each, size=space.on_disk(each.size)) for each in census.results()]
        runs = census.runs()
        unfinished = [*checkpoints(store, space, runs), *working_folders(store, space, runs)]
        driven = {run.record.id for run in runs if run.record and run.record.status == "running"}
        active = self._active() | driven
        chosen = Selection(runs, results, objects, lambda run: self._release(run, runs))
        # A running run's newest objects have no record yet, and look like anybody's leftovers.
        orphans = set() if active else chosen.orphans
        code = {} if active else unneeded_code(self._volume, self._area(census, "exports"))
        leftovers = self._lone_copies() | ({} if active else self._reachable(census.leftovers))
        waste = sum(objects[each] for each in orphans) + sum((code | leftovers).values())
        files = [] if policy.max_size is None else self._all_files(runs)
        # The trash and the orphans go once no run is going on, so no run is dropped in their place.
        size = total(file for file in files if not file.key.startswith(f"{self._trash.folder}/"))
        size -= waste + sum(objects[each] for each in chosen.orphans - orphans)
        idle = [each for each in unfinished if not self._is_in_use(each, active)]
        chosen.apply(policy, active | self._behind_links(runs), idle, size)
        doomed, remains = chosen.freed | orphans, Counter(each.kind for each in chosen.remains)
        report = Collected(
            runs=[run_id_of(run.folder) for run in chosen.runs],
            results=len(chosen.results),
            objects=len(doomed) + len(code),
            checkpoints=remains["checkpoint"],
            leftovers=len(leftovers) + remains["leftover"],
            bytes=chosen.bytes + waste,
            waits_for=sorted(active),
            driverless=sorted(active - driven),
        )
        records = [each.name for each in chosen.results if not space.is_behind_link(each.name)]
        keys = [*records, *map(store.objects.key, doomed), *code]
        if not dry:
            self._remove(chosen, keys, leftovers)
        if policy.max_size is not None:
            left = self._left(files, chosen, [*keys, *leftovers]) if dry else self._all_files(runs)
            report.size = total(left)
            if report.size > policy.max_size:
                labelled = any(map(policy.protects, runs))
                report.kept = explain(left, labelled=labelled, active=bool(active))
        ahead = {run_id_of(run.folder) for run in runs if is_ahead(ended(run))}
        report.ahead = sorted(ahead - {*report.runs})
        report.linked, report.unreadable = sorted(space.links), sorted(space.unreadable)
        return report

    def _remove(self, chosen: Selection, keys: list[str], leftovers: dict[str, int]) -> None:
        for run in chosen.runs:
            self._drop(run)
        active = self._active() if chosen.remains else set()
        for each in chosen.remains:
            if not self._is_in_use(each, active):
                with suppress(StorageError):  # another user's, which the report then shows as kept
                    self._remove_remains(each)
        self._throw(keys)
        self._empty_trash()
        self._store.objects.each(self._volume.delete, list(self._lone_copies()))
        if not self._active():
            remove_leftovers(self._store, self._space, leftovers)

    def _remove_remains(self, remains: Remains) -> None:
        if not self._store.folder:
            self._store.checkpoints.discard_run(_first_run(remains))
            return
        for key in reversed(remains.keys):
            aside = f"{LOCAL}/scratch/{process_mark()}{os.urandom(4).hex()}"
            if remains.kind == "checkpoint" and not self._space.is_behind_link(aside):
                self._volume.move(key, aside)  # so that no run ever finds half of it
                self._volume.remove_tree(aside)
            else:
                self._volume.remove_tree(key)

    def _left(self, files: list[Usage], chosen: Selection, keys: list[str]) -> list[Usage]:
        """Give the files that would be left. Shared copies count with their step folders."""
        gone = {*keys, *(file.key for run in chosen.runs for file in self._files_of(run))}
        folders = (*(k for each in chosen.remains for k in each.keys), self._trash.folder, _COPIES)
        starts = tuple(f"{folder}/" for folder in folders)
        return [file for file in files if file.key not in gone and not file.key.startswith(starts)]

    def _area(self, census: Census, name: str) -> dict[str, int]:
        return self._reachable(census.area(name))

    def _reachable(self, sizes: dict[str, int]) -> dict[str, int]:
        space = self._space
        return {key: space.on_disk(n) for key, n in sizes.items() if not space.is_behind_link(key)}

    def _behind_links(self, runs: list[RunEntry]) -> set[str]:
        return {run_id_of(run.folder) for run in runs if self._space.is_behind_link(run.folder)}

    def _lone_copies(self) -> dict[str, int]:
        """Give the shared copies that no step folder has. A run that misses one makes another."""
        files = self._space.files([_COPIES]) if self._store.folder else []
        lone = (file for file in files if file.links == 1 or self._names.get(file.identity) == 0)
        return {file.key: file.size for file in lone if file.key != _COPIES}

    def _release(self, run: RunEntry, runs: list[RunEntry]) -> int:
        """Give the bytes that the store loses with the run's files, after those released before.

        A file's count of links can't tell, since a backup may have linked to it too.
        """
        freed = 0
        for file in self._files_of(run):
            if file.links > 1:
                if not self._names:
                    self._names.update(f.identity for each in runs for f in self._files_of(each))
                self._names[file.identity] -= 1
            if file.links == 1 or not self._names[file.identity]:
                freed += file.size
        return freed

    def _is_in_use(self, remains: Remains, active: set[str]) -> bool:
        if remains.kind == "checkpoint":
            return bool(active) and self._store.checkpoints.is_in_use(_first_run(remains))
        return bool(active)  # any run that is going on may have it

    def _own_folders(self, run: RunEntry) -> list[str]:
        jobs = f"{INTERNAL}/jobs/{run_id_of(run.folder)}"
        folders = [*_step_folders(run), *([jobs] if run.record else []), run.folder]
        return [folder for folder in folders if not self._space.is_behind_link(folder)]

    def _files_of(self, run: RunEntry) -> list[Usage]:
        if run.folder not in self._files:
            self._files[run.folder] = self._space.files(self._own_folders(run))
        return self._files[run.folder]

    def _all_files(self, runs: list[RunEntry]) -> list[Usage]:
        return self._space.files([INTERNAL, *(f for run in runs for f in _step_folders(run))])

    def _active(self) -> set[str]:
        """Runs that have a driver, or jobs that outlived it."""
        driven = {run.id for run in self._store.journals.newest_first() if run.status == "running"}
        jobs = self._volume.walk(f"{INTERNAL}/jobs")
        return driven | {key.split("/")[2] for key in jobs if key.endswith("/ticket")}

    def _drop(self, run: RunEntry) -> None:
        if run.record:
            self._store.journals.forget(run.record)
        folders, run_id = self._own_folders(run), run_id_of(run.folder)
        for folder in folders:  # the journal goes last, as it names the others
            self._volume.remove_tree(folder)
        for folder in {each.rpartition("/")[0] for each in folders}:
            if run_id in folder and (path := self._volume.local_path(folder)):
                with suppress(OSError):
                    path.rmdir()

    def _throw(self, keys: list[str]) -> None:
        if keys and not self._space.is_behind_link(f"{self._trash.folder}/"):
            heap = f"{time.time():.0f}-{os.urandom(4).hex()}"
            self._store.objects.each(lambda key: self._trash.throw(heap, key), keys)
            self._name_witnesses(heap)

    def _name_witnesses(self, heap: str) -> list[str]:
        """The runs that may have seen the heap's content in its place."""
        witnesses = sorted(self._active())
        self._volume.put(f"{self._trash.folder}/{heap}/{_WITNESSES}", serial.dumps(witnesses))
        return witnesses

    def _empty_trash(self) -> None:
        is_linked = self._space.is_behind_link
        heaps = (h for h in self._trash.heaps() if not is_linked(f"{self._trash.folder}/{h}/"))
        witnesses = {heap: self._witnesses(heap) for heap in heaps}
        if not witnesses:
            return
        active = self._active()
        census = Census(self._store)
        runs = census.runs()
        used = usages(runs)
        needed = {digest for run in runs for digest in run.objects | run.extras}
        contents = {heap: census.area(f"trash/{heap}") for heap in witnesses}
        for heap, keys in contents.items():
            records = {k: size for k, size in keys.items() if "/results/" in k or "/variants/" in k}
            for result in census.results(records):
                if result.key and used[usage(result)]:
                    self._restore(heap, result.name)
        needed.update(digest for result in census.results() for digest in result.objects)
        for heap, keys in contents.items():
            code = {key: size for key, size in keys.items() if "/exports/" in key}
            exported_meanwhile = code.keys() - unneeded_code(self._volume, code)
            for key in keys:
                is_needed = "/objects/" in key and key.rpartition("/")[2] in needed
                if is_needed or key in exported_meanwhile:
                    self._restore(heap, key)
            if (named := witnesses[heap]) is not None and active.isdisjoint(named):
                self._volume.remove_tree(f"{self._trash.folder}/{heap}")

    def _witnesses(self, heap: str) -> list[str] | None:
        """None while another `gc` may still be filling the heap."""
        data = self._volume.get(f"{self._trash.folder}/{heap}/{_WITNESSES}")
        if (named := serial.loads_or_none(data, list[str])) is not None:
            return named
        made = heap.partition("-")[0]
        is_abandoned = not made.isdigit() or abs(time.time() - int(made)) > ABANDONED_SECONDS
        return self._name_witnesses(heap) if is_abandoned else None

    def _restore(self, heap: str, key: str) -> None:
        original = self._trash.original(heap, key)
        if self._volume.sizes([original]) == [None]:
            self._trash.take_back(original)
