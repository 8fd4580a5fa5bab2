"""A real project, with pandas datasets and scikit-learn."""

import json
import shutil

import pytest
from support.kedro_projects import KEDRO, KedroProject, ran

pytestmark = pytest.mark.slow

MODELS = {f"{model}.{node}" for model in ("strong", "weak") for node in ("train", "evaluate")}
NODES = {"clean", "join", "split", "report", *MODELS}


def outputs(project):
    """Of a versioned dataset, the latest."""
    files = sorted(path for path in (project.root / "data").rglob("*") if path.is_file())
    return {path.name: path.read_bytes() for path in files}


def test_it_gives_what_kedro_gives_and_runs_only_what_changed(project, tmp_path):
    project.rents()
    twin = KedroProject(tmp_path / "twin").rents()
    twin.call(KEDRO, "run")
    expected = outputs(twin)
    assert len(expected) == 11

    first = project.run()
    assert first.statuses == dict.fromkeys(NODES, "ran")
    assert project.executions() == dict.fromkeys(NODES, 1)
    assert outputs(project) == expected

    # Nothing here is a change, but for the deleted files.
    project.edit("src/rents/nodes.py", "def join(", "def unused(): ...\n# A comment.\ndef join(")
    project.edit("src/rents/hooks.py", "It took", "The run took")
    project.write("conf/base/parameters.yml", "split: {seed: 3, test_size: 0.25}\nlargest: 150\n")
    project.edit("conf/base/catalog.yml", 'sep: ",", index_col: id', 'index_col: id, sep: ","')
    project.edit("conf/base/catalog.yml", "districts:\n", "districts:\n  metadata: {layer: raw}\n")
    project.write("conf/local/catalog.yml", "other: {type: json.JSONDataset, filepath: o.json}")
    (project.root / "data/08_reporting/weak.json").unlink()
    (project.root / "data/08_reporting/districts/b.csv").unlink()
    shutil.rmtree(project.root / "data/02_intermediate")
    done = project.call(KEDRO, "stepwell", "run", "--json", cwd=project.root / "src")
    report = json.loads(done.stdout[done.stdout.index("{\n") :])  # Kedro logs a line first
    assert {step["status"] for step in report["steps"]} == {"reused"}
    assert "The run took" in done.stderr
    assert project.executions() == {}
    assert outputs(project) == expected

    tuned = project.run("-p", "weak.alpha=500")
    assert ran(tuned) == {"weak.train", "weak.evaluate"}
    assert [reason["message"] for reason in tuned.step("weak.train")["reasons"]] == [
        "the argument params:weak.alpha changed from 0.1 to 500"
    ]
    assert outputs(project)["weak.pkl"] != expected["weak.pkl"]

    # The earlier model is reused and becomes the latest version. The same bytes stop a change.
    project.write("data/02_intermediate/joined.parquet", "edited")
    project.edit("src/rents/nodes.py", "flats.dropna()", "flats.dropna().copy()")
    back = project.run()
    assert ran(back) == {"clean", "join"}
    assert back.reasons("clean") == [("code", "rents.nodes.clean")]
    assert back.reasons("join") == [("output", "data/02_intermediate/joined.parquet")]
    assert outputs(project) == expected

    # A fresh checkout elsewhere, with the same store.
    shutil.rmtree(twin.root / "data")
    for name in ("src", "conf", "data/01_raw"):
        shutil.copytree(project.root / name, twin.root / name, dirs_exist_ok=True)
    assert ran(twin.run("--store", project.root / ".stepwell")) == set()
    assert outputs(twin) == expected

    plan = project.json("plan", ".:prepare", "--env", "small")["steps"]
    assert [(step["id"], step["status"]) for step in plan] == [
        ("clean", "will_run"),
        ("join", "depends"),
    ]
    assert plan[0]["reasons"][0]["message"] == "the argument params:largest changed from 150 to 90"
