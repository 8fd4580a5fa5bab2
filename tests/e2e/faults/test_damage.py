"""Damage in a store is found by `verify`, and mended by the next run that needs the thing."""

import json
import os
import shutil
import time

import pytest
from support.faulty import PIPELINE, expected, flags, stored
from support.projects import Project


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def delete(path):
    path.unlink()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished") / "project")
    project.pipeline(PIPELINE)
    assert project.run()["result"] == expected()
    project.executions()
    return project.root


@pytest.fixture
def project(project, finished):
    shutil.copytree(finished, project.root, dirs_exist_ok=True)
    return project


def is_snapshot(path):
    return path.read_bytes().startswith(b'{"files":[{"path":"pipeline.py"')


def found_by_verify(project):
    return {each["url"] for each in project.json("verify", code=1)["damage"]}


@pytest.mark.slow
@pytest.mark.parametrize("harm", [truncate, alter, delete])
@pytest.mark.parametrize("area", ["objects", "results"])
def test_everything_damaged_is_found_and_made_again(project, harm, area):
    # The list of the source files stays, as only that tells which of them are missing.
    paths = [e for e in stored(project, area) if e.stat().st_size and not is_snapshot(e)]
    for path in paths:
        harm(path)
    assert found_by_verify(project) == set(map(str, paths))
    assert project.run(*flags(extra=1))["result"] == expected(extra=1)
    assert set(project.executions().values()) == {1}
    assert set(project.run(*flags(extra=1)).statuses.values()) == {"reused"}


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["list", "source"])
def test_lost_code_is_found_and_stored_again(project, lost):
    source = (project.root / "pipeline.py").read_bytes()
    time.sleep(0.1)
    project.run()
    is_lost = is_snapshot if lost == "list" else lambda path: path.read_bytes() == source
    (path,) = filter(is_lost, stored(project, "objects"))
    delete(path)
    assert found_by_verify(project) == {str(path)}
    project.run()
    assert project.json("verify")["ok"]


def test_damage_that_only_a_load_finds_is_mended_in_the_same_run(project):
    alter(max(stored(project, "objects"), key=lambda path: path.stat().st_size))
    report = project.run(*flags(extra=1))
    assert report["result"] == expected(extra=1)
    assert report.statuses == {"source": "ran", "item": "reused", "merge": "ran"}
    assert report.reasons("source")[0][0] == "damaged"
    assert project.executions() == {"source": 1, "merge": 1}
    assert project.json("verify")["ok"]


def test_a_damaged_index_and_leftovers_are_no_damage(project):
    index = f"digests-{os.uname().nodename}-{os.getuid()}.sqlite"
    project.write(f".stepwell/_store/local/{index}", "junk" * 999)
    partial = project.write(".stepwell/_store/objects/00/.half.partial", "half")
    with open(stored(project, "journals")[-1], "ab") as journal:
        journal.write(b'{"sum":"12')
    assert project.json("verify")["ok"]
    assert set(project.run().statuses.values()) == {"reused"}
    assert project.json("gc")["leftovers"] == 1 and not partial.exists()


@pytest.mark.parametrize("name", ["run.json", "steps-000000.jsonl"])
def test_a_damaged_journal_affects_no_other_run(project, name):
    (journal,) = (path for path in stored(project, "journals") if path.name == name)
    alter(journal)
    assert found_by_verify(project) == {str(journal)}
    report = project.run()
    assert set(report.statuses.values()) == {"reused"}
    assert project.json("runs")[0]["id"] == project.json("show")["id"] == report["id"]


@pytest.mark.parametrize("harm", [truncate, delete])
def test_a_finished_runs_journal_that_lost_more_than_its_last_line_is_found(project, harm):
    journal = stored(project, "journals")[-1]
    journal.write_bytes(journal.read_bytes()[:-20])
    assert project.json("verify")["ok"]
    harm(journal)
    assert found_by_verify(project) == {str(journal.parent)}


def test_gc_keeps_a_run_whose_labels_cannot_be_read(project):
    alter(stored(project, "journals")[0])
    assert project.json("gc", "--older-than", "1d", "--keep-label", "release")["runs"] == []
    assert len(project.json("gc", "--older-than", "1d")["runs"]) == 1


def test_a_newer_store_is_refused_untouched(project):
    project.write(".stepwell/_store/format.json", json.dumps({"format": 2}))

    def state():
        return {path: path.stat().st_mtime_ns for path in (project.root / ".stepwell").rglob("*")}

    before = state()
    for command in (["run", "pipeline.py"], ["gc", "--older-than", "0s"], ["runs"]):
        assert "Upgrade Stepwell" in project.cli(*command, code=2).stderr
    assert state() == before
