"""A store that a release wrote opens whole."""

import shutil
import sys
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(params=["0.1.0"])
def released(request, project):
    shutil.copytree(HERE / "project", project.root, dirs_exist_ok=True)
    with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(project.root / "store")
    project.env["REGION"] = "north"
    return project


def test_it_opens_whole(released):
    assert released.json("verify")["ok"]
    newest, before, *_, first = runs = released.json("runs")
    assert [run["labels"]["build"] for run in runs] == [*["10", "100"] * 3, "failed"]
    failed = released.json("show", first["id"])["steps"][2]
    assert (failed["id"], failed["status"]) == ("fit", "failed")
    assert "ZeroDivisionError" in failed["error"]["message"]
    shown = released.json("show", newest["id"])
    assert (shown["result"], shown["steps"][2]["metrics"]) == (3100, {"loss": 1 / 30})
    assert "factor.txt" in released.cli("why", newest["id"], "scale").stdout
    assert "factor.txt" in released.cli("diff", before["id"], newest["id"]).stdout
    assert "scaling 3" in released.cli("logs", newest["id"], "scale").stdout
    assert released.cli("get", newest["id"], "fit", "notes.txt").stdout == "north"
    released.write("copy.txt", "north")
    assert released.json("origin", "copy.txt")["step"] == "fit"
    assert released.json("label", first["id"], "stage=prod")["labels"]["stage"] == "prod"
    assert released.json("gc")["results"] == 0


def test_its_values_load(released):
    script = "import stepwell as sw; print([each.result for each in sw.get_run().steps])"
    values = f"[[2, 3], [20, 30], (Model(weights=[40.0, 60.0]), {bytes(3000)}), 3100.0]\n"
    assert released.call(sys.executable, "-c", script).stdout == values


def test_results_from_under_other_rules_are_made_again_and_it_says_so(released):
    released.write("factor.txt", "10\n")
    report = released.run()
    assert (set(report.statuses.values()), report["result"]) == ({"ran"}, 3100)
    assert {tuple(report.reasons(step)) for step in report.statuses} == {
        (("rules", "the reuse rules"),)
    }
    assert "from version 1 to version" in released.cli("why", "latest", "fit").stdout
    assert set(released.run().statuses.values()) == {"reused"}
