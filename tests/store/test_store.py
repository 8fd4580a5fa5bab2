"""The store's format, objects, step folders and local inputs."""

import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from stepwell.model.errors import DamagedError, StorageError, UsageError
from stepwell.model.records import Driver, RunRecord, StoredFile
from stepwell.store.journals import TakenOverError
from stepwell.store.liveness import this_driver
from stepwell.store.sealing import seal
from stepwell.store.store import FORMAT, Store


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
    elsewhere = Driver("another machine", 1, "")
    run = RunRecord("a" * 12, "running", "main", "main", 1, 1, elsewhere)
    asleep = store.journals.begin(run)
    store.volume.put(
        f"_store/journals/{store.journals.names()[0]}/run.json", seal(replace(run, heartbeat=1))
    )
    resumed = replace(run, driver=this_driver(), status="succeeded")
    store.journals.begin(resumed, store.journals.take_over(run)).close()
    run.status = "failed"
    with pytest.raises(TakenOverError):
        asleep.close()
    assert store.journals.find("latest").status == "succeeded"
    with pytest.raises(UsageError, match="has succeeded"):
        store.journals.take_over(run)
