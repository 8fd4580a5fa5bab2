"""`gc`: removing what nothing refers to, and the runs and results that a policy drops."""

import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from stepwell.model import serial
from stepwell.store.journals import run_id_of
from stepwell.store.store import INTERNAL, Store
from stepwell.store.upkeep.census import Census, RunEntry
from stepwell.store.upkeep.exports import unneeded_code
from stepwell.store.upkeep.job_folders import abandoned_job_folders, remove_job_folders
from stepwell.store.upkeep.leftovers import ABANDONED_SECONDS, remove_leftovers
from stepwell.store.upkeep.retention import Policy, Selection, usage, usages

_WITNESSES = "runs.json"
_DOCTORS_STORE = f"{INTERNAL}/doctor"


@dataclass
class Collected:
    runs: list[str] = field(default_factory=list)
    results: int = 0
    objects: int = 0
    leftovers: int = 0
    bytes: int = 0
    waits_for: list[str] = field(default_factory=list)  # runs after whose end more can go
    driverless: list[str] = field(default_factory=list)  # those of them that only have jobs left


def _step_folders(run: RunEntry) -> list[str]:
    """Only those that can be the run's own, since what a journal names is about to be deleted."""
    run_id = run_id_of(run.folder)
    return [f for f in run.step_folders if run_id in f and not {"", ".."} & set(f.split("/"))]


class Collector:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._volume = store.volume
        self._trash = store.trash

    def collect(self, policy: Policy, *, dry: bool) -> Collected:
        report, probes = self._collect(policy, dry), self._collect_probes(dry)
        folders = abandoned_job_folders()
        report.leftovers += len(probes.runs) + len(folders)
        report.bytes += probes.bytes
        remove_job_folders([] if dry else folders)
        return report

    def _collect_probes(self, dry: bool) -> Collected:
        """Nothing refers to a run of `stepwell doctor` once it has ended."""
        if self._volume.get(f"{_DOCTORS_STORE}/{INTERNAL}/format.json") is None:
            return Collected()
        with closing(Store(self._volume.url(_DOCTORS_STORE), Path("/"), create=False)) as store:
            return Collector(store)._collect(Policy(cutoff=time.time()), dry)

    def _collect(self, policy: Policy, dry: bool) -> Collected:
        census = Census(self._store)
        # What is referred to is listed first, so nothing that is written meanwhile looks unused.
        objects = {key.rpartition("/")[2]: size for key, size in census.area("objects").items()}
        results, runs = census.results(), census.runs()
        by_folder = {run.folder: run for run in runs}
        weigh = cache(lambda folder: sum(self._own_keys(by_folder[folder]).values()))
        driven = {run.record.id for run in runs if run.record and run.record.status == "running"}
        active = self._active() | driven
        chosen = Selection(runs, results, objects, lambda run: weigh(run.folder))
        chosen.apply(policy, active)
        # A running run's newest objects have no record yet, and look like anybody's leftovers.
        doomed = chosen.freed if active else chosen.freed | chosen.orphans
        code = {} if active else unneeded_code(self._volume, census.area("exports"))
        leftovers = {} if active else census.leftovers
        report = Collected(
            runs=[run_id_of(run.folder) for run in chosen.runs],
            results=len(chosen.results),
            objects=len(doomed) + len(code),
            leftovers=len(leftovers),
            bytes=sum(objects[digest] for digest in doomed)
            + sum(result.size for result in chosen.results)
            + sum(weigh(run.folder) for run in chosen.runs)
            + sum(code.values())
            + sum(leftovers.values()),
            waits_for=sorted(active),
            driverless=sorted(active - driven),
        )
        if not dry:
            for run in chosen.runs:
                self._drop(run)
            keys = [result.name for result in chosen.results]
            self._throw([*keys, *map(self._store.objects.key, doomed), *code])
            self._empty_trash()
            if not self._active():
                remove_leftovers(self._store, leftovers)
        return report

    def _own_keys(self, run: RunEntry) -> dict[str, int]:
        folders = [run.folder, *_step_folders(run)]
        return {key: size for folder in folders for key, size in self._volume.walk(folder).items()}

    def _active(self) -> set[str]:
        """Runs that have a driver, or jobs that outlived it."""
        driven = {run.id for run in self._store.journals.newest_first() if run.status == "running"}
        jobs = self._volume.walk(f"{INTERNAL}/jobs")
        return driven | {key.split("/")[2] for key in jobs if key.endswith("/ticket")}

    def _drop(self, run: RunEntry) -> None:
        for folder in _step_folders(run):
            self._volume.remove_tree(folder)
        if run.record:
            self._store.journals.forget(run.record)
            self._store.checkpoints.discard_run(run.record.id)
            self._volume.remove_tree(f"{INTERNAL}/jobs/{run.record.id}")
            for folder in {each.rpartition("/")[0] for each in _step_folders(run)}:
                path = self._volume.local_path(folder)
                if path and run.record.id in folder:
                    with suppress(OSError):
                        path.rmdir()
        self._volume.remove_tree(run.folder)

    def _throw(self, keys: list[str]) -> None:
        if keys:
            heap = f"{time.time():.0f}-{os.urandom(4).hex()}"
            self._store.objects.each(lambda key: self._trash.throw(heap, key), keys)
            self._name_witnesses(heap)

    def _name_witnesses(self, heap: str) -> list[str]:
        """The runs that may have seen the heap's content in its place."""
        witnesses = sorted(self._active())
        self._volume.put(f"{self._trash.folder}/{heap}/{_WITNESSES}", serial.dumps(witnesses))
        return witnesses

    def _empty_trash(self) -> None:
        witnesses = {heap: self._witnesses(heap) for heap in self._trash.heaps()}
        if not witnesses:
            return
        active = self._active()
        census = Census(self._store)
        runs = census.runs()
        used = usages(runs)
        needed = {digest for run in runs for digest in run.objects | run.descriptions}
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
        is_abandoned = not made.isdigit() or time.time() - int(made) > ABANDONED_SECONDS
        return self._name_witnesses(heap) if is_abandoned else None

    def _restore(self, heap: str, key: str) -> None:
        original = self._trash.original(heap, key)
        if self._volume.sizes([original]) == [None]:
            self._trash.take_back(original)
