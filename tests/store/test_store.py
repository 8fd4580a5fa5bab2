"""These tests cover the store's format, objects, step folders and local inputs."""

import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from stepwell.fingerprint import files
from stepwell.model.errors import DamagedError, StorageError, UsageError
from stepwell.model.records import DriverIdentity, RunRecord, StoredFile
from stepwell.store.format import FORMAT, dump_checked
from stepwell.store.journals import TakenOverError
from stepwell.store.liveness import this_driver
from stepwell.store.store import Store


@pytest.fixture
def store(tmp_path):
    with closing(Store("store", tmp_path, create=True)) as opened:
        yield opened


def test_the_format_is_versioned_and_a_newer_one_is_refused(store, tmp_path):
    marker = store.folder / "_store/format.json"
    assert json.loads(marker.read_text())["format"] == FORMAT
    marker.unlink()
    marker.write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(StorageError, match="Upgrade Stepwell"):
        Store("store", tmp_path, create=True)


def test_an_altered_object_is_never_handed_out(store, tmp_path):
    digest = store.objects.put(b"good")
    path = store.folder / store.objects.key(digest)
    path.unlink()
    path.write_bytes(b"evil")
    assert store.objects.faults({digest: 4}) == {digest: "altered"}
    with pytest.raises(DamagedError):
        store.objects.copy_to(digest, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_outputs_never_replace_a_step_folders_own_files(store):
    digest = store.objects.put(b"mine")
    names = ["log.txt", "_log.txt", "step.json/inner", "a\nb", "50% #1"]
    store.folders.write("step", {}, [StoredFile(name, digest) for name in names], b"the log")
    folder = store.folder / "step"
    mine = {path for path in folder.rglob("*") if path.is_file() and path.read_bytes() == b"mine"}
    places = ["_log.txt", "__log.txt", "_step.json/inner", "a%0Ab", "50% #1"]
    assert mine == {folder / place for place in places}
    assert store.folders.read_log("step", 4) == b"log"


def test_a_folder_is_known_by_name_and_content_but_not_by_place(store, tmp_path):
    def digest(where, text):
        folder = tmp_path / where
        (folder / "empty").mkdir(parents=True)
        (folder / "a.txt").write_text(text)
        (folder / "loop").symlink_to(folder)
        value = store.local_files.folder(folder)
        assert value.keys == ["a.txt", "empty/"]
        return value.digest

    first = digest("one/data", "a")
    assert first == digest("two/data", "a")
    assert first not in (digest("three/data", "b"), digest("one/other", "a"))


def test_a_driver_that_wakes_after_a_takeover_writes_nothing(store):
    elsewhere = DriverIdentity("another machine", 1, "")
    run = RunRecord("a" * 12, "running", "main", "main", 1, 1, elsewhere)
    asleep = store.journals.begin(run)
    store.volume.put(
        f"_store/journals/{store.journals.names()[0]}/run.json",
        dump_checked(replace(run, heartbeat=1)),
    )
    resumed = replace(run, driver=this_driver(), status="succeeded")
    store.journals.begin(resumed, store.journals.take_over(run)).close()
    run.status = "failed"
    with pytest.raises(TakenOverError):
        asleep.close()
    assert store.journals.find("latest").status == "succeeded"
    with pytest.raises(UsageError, match="has succeeded"):
        store.journals.take_over(run)


def test_a_new_objects_digest_is_not_trusted_after_a_restart(store, tmp_path, monkeypatch):
    (source := tmp_path / "model").write_bytes(data := b"M" * (2 << 20))
    store.objects.put_file(source, digest := files.digest_bytes(data))
    # A power cut leaves zeros with the times that the index has.
    (path := store.folder / store.objects.key(digest)).write_bytes(bytes(len(data)))
    store.digests.remember(path, digest)
    assert store.objects.faults({digest: len(data)}) == {}
    monkeypatch.setattr(files, "_boot", lambda: b"the next start")
    assert store.objects.faults({digest: len(data)}) == {digest: "altered"}


@pytest.mark.parametrize("size", [10, 2 << 20])
def test_a_private_file_stays_private_in_a_groups_store(tmp_path, size):
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2770)
    (source := tmp_path / "key").write_bytes(data := b"K" * size)
    with closing(Store("team", tmp_path, create=True)) as store:
        store.objects.put_file(source, digest := files.digest_bytes(data), private=True)
        store.trash.throw("heap", store.objects.key(digest))
        for folder in "made", "reused":
            store.folders.write(folder, {}, [StoredFile("key", digest, size, private=True)])
        copies = [p for p in store.folder.rglob("*") if p.is_file() and p.read_bytes() == data]
        assert len(copies) >= 4 and {path.stat().st_mode & 0o077 for path in copies} == {0}
        store.objects.put_file(source, digest)
        assert (store.folder / store.objects.key(digest)).stat().st_mode & 0o060 == 0o060
