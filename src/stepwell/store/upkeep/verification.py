"""`verify` finds all damage in a store, and notes for the next run what that wouldn't see."""

import os
from contextlib import suppress
from typing import NamedTuple

from stepwell.fingerprint.files import digest_file
from stepwell.model.errors import DamagedError
from stepwell.store.snapshots import SNAPSHOT_MEMO
from stepwell.store.store import Store
from stepwell.store.upkeep.census import Census, RunEntry


class Damage(NamedTuple):
    """One thing in the store that isn't as it should be."""

    kind: str  # It is "object", "result" or "journal".
    fault: str  # It is "missing", "altered" or "incomplete".
    url: str


class VerificationReport(NamedTuple):
    """How many things of each kind `verify` has checked, and the damage that it found."""

    objects: int
    results: int
    runs: int
    damage: list[Damage]


def _is_intact(store: Store, key: str) -> bool:
    """Tell whether an object's content still has its digest.

    One that has gone since it was listed is left to the search for missing ones, and another user's
    private one can't be checked.
    """
    path = store.volume.local_path(key)
    copy = store.scratch / os.urandom(8).hex()
    try:
        if path is None and not store.volume.download(key, copy):
            return True
        return digest_file(path or copy) == key.rpartition("/")[2]
    except OSError as error:
        return isinstance(error, FileNotFoundError | PermissionError)
    finally:
        copy.unlink(missing_ok=True)


def _missing(store: Store, census: Census, keys: set[str]) -> list[str]:
    """Look for these keys again, also in the trash, since runs and `gc` may be at work."""
    if not keys:
        return []
    thrown = census.area("trash")
    heaps = store.trash.heaps()
    wanted = sorted(k for k in keys if not any(store.trash.key_in(h, k) in thrown for h in heaps))
    return [
        key for key, size in zip(wanted, store.volume.sizes(wanted), strict=True) if size is None
    ]


def verify(store: Store) -> VerificationReport:
    """Read every record and object of the store."""
    # What refers is read before what it refers to, the reverse of the order of writing.
    census = Census(store)
    runs, results, objects = census.runs(), census.results(), census.area("objects")
    altered: list[str] = []
    cut: list[str] = []

    def check_object(key: str) -> None:
        if not _is_intact(store, key):
            altered.append(key)
            digest = key.rpartition("/")[2]
            if not store.objects.faults({digest: objects[key]}):
                store.objects.note_damage(digest)

    def check_journal(run: RunEntry) -> None:
        if run.record and not run.damaged and store.journals.is_cut_short(run.record):
            with suppress(DamagedError):  # `gc` has just dropped it.
                if store.journals.reread(run.record) == run.record:
                    cut.append(run.folder)

    store.objects.each(check_object, list(objects))
    store.objects.each(check_journal, runs)
    needed = {digest for run in runs for digest in run.objects}
    needed.update(digest for result in results for digest in result.objects)
    absent = {store.objects.key(digest) for digest in needed} - objects.keys()
    used = {store.results.name_of(key) for run in runs for key, _ in run.results}
    found = [
        ("object", "altered", sorted(altered)),
        ("object", "missing", _missing(store, census, absent)),
        ("result", "altered", [each.name for each in results if not each.key]),
        ("result", "missing", _missing(store, census, used - {each.name for each in results})),
        ("journal", "altered", [name for run in runs for name in run.damaged]),
        ("journal", "altered", store.journals.labels.damaged()),
        ("journal", "incomplete", sorted(cut)),
    ]
    damage = [Damage(kind, fault, store.volume.url(k)) for kind, fault, keys in found for k in keys]
    if damage:  # The next run then stores its source files again.
        with suppress(OSError):
            (store.local / SNAPSHOT_MEMO).unlink()
    return VerificationReport(len(objects), len(results), len(runs), damage)
