import os
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from stepwell.integrations.exports import upload
from stepwell.integrations.exports.runtime.bootstrap import code_objects, fetch_code
from stepwell.jobs.shipment import Shipment
from stepwell.store.liveness import new_job_folder
from stepwell.store.store import Store
from stepwell.store.upkeep import collection
from stepwell.store.upkeep.retention import RetentionPolicy


@pytest.fixture
def store(tmp_path):
    with closing(Store("store", tmp_path, create=True)) as opened:
        yield opened


def gc(store, dry=False):
    return collection.GarbageCollector(store).collect(RetentionPolicy(cutoff=float("inf")), dry=dry)


def export(store, text):
    (root := store.folder.parent / "project").mkdir(exist_ok=True)
    (root / "shared").write_text("shared")
    (root / "own").write_text(text)
    return upload._send(Shipment(root, []), store, "main", Path("out.yaml"))


def fetched(store, listing):
    fetch_code(store, listing, root := store.scratch / os.urandom(4).hex())
    return {file.name: file.read_text() for file in root.iterdir()}


def record_of(store, listing):
    return store.folder / f"_store/exports/records/{listing}.json"


def test_exported_code_goes_only_once_no_record_names_it(store):
    old, new = export(store, "old"), export(store, "new")
    code_objects(store).put(b"of an export that was broken off")
    assert gc(store).objects == 1
    assert fetched(store, old) == {"shared": "shared", "own": "old"}

    record_of(store, old).unlink()
    whole = record_of(store, new).read_bytes()
    record_of(store, new).write_bytes(whole[:-9])
    assert gc(store).objects == 0
    record_of(store, new).write_bytes(whole)
    assert [gc(store, dry).objects for dry in (True, False, False)] == [2, 2, 0]
    assert fetched(store, new) == {"shared": "shared", "own": "new"}
    assert store.trash.heaps() == []


def test_a_gc_in_the_middle_of_an_export_takes_nothing_from_it(store, monkeypatch):
    keep, taken = upload.keep_export, []

    def after_a_gc(*arguments):
        taken.append(gc(store).objects)
        keep(*arguments)

    monkeypatch.setattr(upload, "keep_export", after_a_gc)
    assert fetched(store, export(store, "a"))["own"] == "a"
    assert taken == [3, 0]


def test_an_export_in_the_middle_of_a_gc_loses_nothing(store, monkeypatch):
    record_of(store, listing := export(store, "a")).unlink()
    throw = collection.GarbageCollector._throw
    monkeypatch.setattr(
        collection.GarbageCollector, "_throw", lambda *given: export(store, "a") and throw(*given)
    )
    gc(store)
    assert fetched(store, listing)["own"] == "a"


@pytest.mark.parametrize("clear", [gc, lambda _: new_job_folder()], ids=["gc", "the next job"])
def test_only_the_folders_of_this_machines_dead_jobs_are_cleared(
    store, tmp_path, monkeypatch, clear
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    alive = new_job_folder()
    with subprocess.Popen(["true"]) as process:
        prefix = alive.name.split("-")[:3]
    dead = alive.with_name("-".join([*prefix, str(process.pid), "a"]))
    elsewhere = alive.with_name(f"stepwell-job-{'0' * 16}-{process.pid}-a")
    (dead / "project").mkdir(parents=True)
    (elsewhere / "project").mkdir(parents=True)
    (link := Path(f"{dead}link")).symlink_to(elsewhere)
    assert gc(store, dry=True).leftovers == 1 and dead.exists()
    clear(store)
    assert [each.exists() for each in (dead, alive, link / "project")] == [False, True, True]
