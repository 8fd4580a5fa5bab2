"""The examples, on copies of their folders."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.projects import EXAMPLES, STEPWELL, Report


@pytest.fixture
def examples(project):
    litter = shutil.ignore_patterns(".stepwell", "__pycache__", "registry")
    shutil.copytree(EXAMPLES, project.root / "examples", ignore=litter)
    return project.root / "examples"


def files_that_git_sees(folder):
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    return subprocess.check_output(["git", "status", "--porcelain", "-uall"], cwd=folder)


@pytest.mark.slow
def test_the_demo_reuses_training_and_registers_only_better_models(project, examples):
    before = files_that_git_sees(examples)
    demo = examples / "diabetes/.stepwell/demo"
    project.write(demo / "registry/model-1.json", '{"mse": 0}')
    project.call("sh", examples / "demo.sh", *STEPWELL)
    assert files_that_git_sees(examples) == before

    store = "--store", demo / "store"
    runs = [Report(project.json("show", run["id"], *store)) for run in project.json("runs", *store)]
    assert list(runs[0].statuses) == ["load", "split", "train", "evaluate", "register"]
    assert {run["labels"]["build"]: " ".join(run.statuses.values()) for run in runs} == {
        "1": "ran ran ran ran ran",
        "2": "reused reused reused ran skipped",
        "3": "reused reused ran ran ran",
    }
    first, second = (json.loads(path.read_text()) for path in sorted(demo.glob("registry/*")))
    assert (first["build"], second["build"]) == ("1", "3")
    assert second["mse"] == runs[0].step("train")["metrics"]["mse"] < first["mse"]
    assert first["mse"] == pytest.approx(3425.834)
    shipped = json.loads((examples / "batch_scoring/model.json").read_text())
    assert shipped["coefficients"] == pytest.approx(first["coefficients"])


@pytest.mark.slow
def test_batch_scoring_merges_the_scores_of_a_folder(project, examples):
    folder = examples / "batch_scoring"
    before = files_that_git_sees(examples)
    project.run(target=folder / "pipeline.py")
    assert files_that_git_sees(examples) == before

    tuesday = folder / "batches/tuesday.csv"
    from_a_spreadsheet = f"{tuesday.read_text().upper()},,,\n".replace(",", ";")
    project.write(folder / "batches/wednesday.csv", from_a_spreadsheet.encode("utf-8-sig"))
    run = project.run(target=folder / "pipeline.py")
    assert run.step("score")["items"] == {"ran": 1, "reused": 2, "failed": 0}
    table = pd.read_csv(Path(run.folder("merge"), "scores.csv"))
    assert list(table["file"].unique()) == ["monday.csv", "tuesday.csv", "wednesday.csv"]
    model = json.loads((folder / "model.json").read_text())
    rows = np.loadtxt(tuesday, delimiter=",", skiprows=1)
    scores = rows @ list(model["coefficients"].values()) + model["intercept"]
    assert list(table["score"][5:]) == pytest.approx([*scores, *scores])
