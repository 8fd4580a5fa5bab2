"""What a release's killed runs have left in a store is shown, resumed, cancelled and removed."""

import shutil
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
AREAS = ("jobs", "journals", "starts", "objects", "results", "local/checkpoints", "local/outputs")


@pytest.fixture(params=["0.1.0"])
def unfinished(request, project):
    shutil.copytree(HERE / "unfinished", project.root, dirs_exist_ok=True)
    with tarfile.open(HERE / f"{request.param}-unfinished.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(project.root / "store")
    return project


def killed_runs(project):
    """Return the ids of the runs, by how their map ran."""
    return {run["labels"]["how"]: run["id"] for run in project.json("runs")}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forks", "job", "export"])
def test_a_killed_run_is_shown_cancelled_and_dropped(unfinished, how):
    run = killed_runs(unfinished)[how]
    shown = unfinished.json("show", run)
    assert shown["status"] == "interrupted"
    assert [step["status"] for step in shown["steps"]] == ["ran", "cancelled", "cancelled"]
    assert "squaring 2" in unfinished.cli("logs", run, "square").stdout
    assert unfinished.json("cancel", run) == {"id": run, "status": "cancelled", "survivors": []}
    assert unfinished.json("show", run)["status"] == "cancelled"
    assert unfinished.json("gc")["runs"] == []
    assert unfinished.json("verify")["ok"]
    assert len(unfinished.json("gc", "--max-size", "0")["runs"]) == 3
    left = (path for area in AREAS for path in (unfinished.root / "store/_store" / area).rglob("*"))
    assert list(filter(Path.is_file, left)) == []


def test_killed_runs_are_resumed(unfinished):
    runs = killed_runs(unfinished)
    for run in (runs["forks"], runs["job"]):
        resumed = unfinished.json("resume", run)
        assert (resumed["id"], resumed["status"], resumed["result"]) == (run, "succeeded", 5)
    assert "Retry it there" in unfinished.cli("resume", runs["export"], code=2).stderr
    assert unfinished.json("verify")["ok"]
