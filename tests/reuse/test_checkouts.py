"""Several checkouts can share a store, and each gets the files that steps write."""

import os

import pytest
from support.projects import Project
from support.reuse_cases import CONFIGS


@pytest.fixture(params=CONFIGS)
def checkout(tmp_path, request):
    def make(name, pipeline):
        project = Project(tmp_path / name)
        project.env["STEPWELL_STORE"] = str(tmp_path / "store")
        project.write("stepwell.yaml", request.param)
        project.write("data/in.txt", "input")
        project.pipeline(pipeline)
        return project

    return make


PLACES = """
    import dataclasses
    ROOT = Path(__file__).parent
    DATA = ROOT / "data" / "in.txt"
    TEXT = str(DATA)

    @dataclasses.dataclass
    class Config:
        path: Path = DATA

    @sw.step
    def by_global():
        return DATA.read_text() + open(TEXT).read() + (Path.cwd() / "data/in.txt").read_text()

    @sw.step
    def by_argument(data, path, text, config, many):
        return [open(each).read() for each in (data, path, text, config.path, *many)]

    @sw.step
    def listed():
        return sorted(path.name for path in (ROOT / "data").rglob("*"))

    @sw.step
    def item(data):
        return Path(data).read_text()

    @sw.step
    def logged():
        print("reading", DATA)

    @sw.step
    def returns_root():
        return str(DATA)

    @sw.step
    def returns_path():
        return {"path": DATA}

    @sw.step
    def writes_root():
        (sw.context().output_dir / "where.txt").write_text(TEXT)

    @sw.pipeline
    def main():
        by_global(), listed(), logged(), writes_root(), item.map(sw.files("data"))
        by_argument(sw.File(DATA), DATA, TEXT, Config(), [TEXT] * 100)
        returns_path()
        return returns_root()
"""


def test_a_checkouts_path_counts_only_for_results_that_hold_it(checkout):
    checkout("one", PLACES).run()
    other = checkout("deeper/twö", PLACES)
    report = other.run()
    ran = {name for name, status in report.statuses.items() if status == "ran"}
    assert ran == {"writes_root"}
    assert {report.reasons(name)[0][0] for name in ran} == {"root"}
    assert report["result"] == str(other.root / "data/in.txt")


WRITER = """
    @sw.step
    def train():
        executed("train")
        os.makedirs("models/best", exist_ok=True)
        Path("models/best/weights.tmp").write_text("weights")
        os.replace("models/best/weights.tmp", "models/best/weights.txt")
        Path("serve.sh").write_text("#!/bin/sh")
        os.chmod("serve.sh", 0o755)
        return "models/best"

    @sw.step
    def evaluate(folder):
        executed("evaluate")
        return [Path(folder, name).read_text() for name in os.listdir(folder)]

    @sw.pipeline
    def main():
        return evaluate(train())
"""


def test_written_files_come_back_and_never_overwrite(checkout):
    checkout("one", WRITER).run()
    fresh = checkout("two", WRITER)
    assert {step["status"] for step in fresh.json("plan", "pipeline.py")["steps"]} == {"reused"}
    assert not (fresh.root / "models").exists()
    assert fresh.run()["result"] == ["weights"]
    assert fresh.executions() == {}
    assert (fresh.root / "models/best/weights.txt").read_text() == "weights"
    assert os.access(fresh.root / "serve.sh", os.X_OK)

    # The step itself may overwrite the file. Stepwell may not.
    (fresh.root / "serve.sh").unlink()
    fresh.write("models/best/weights.txt", "edited by hand")
    report = fresh.run()
    assert report.reasons("train") == [("output", "models/best/weights.txt")]
    assert fresh.executions() == {"train": 1}


def test_a_file_written_outside_the_project_is_not_put_back(checkout, tmp_path):
    project = checkout("one", WRITER.replace('"serve.sh"', '"../serve.sh"'))
    project.run()
    (tmp_path / "serve.sh").unlink()
    assert project.run().reasons("train") == [("output", str(tmp_path / "serve.sh"))]


def test_the_name_of_the_checkout_counts_for_a_step_that_takes_it(checkout):
    pipeline = """
        ROOT = Path(__file__).resolve().parent

        @sw.step
        def direct():
            here = Path(__file__).resolve().parent
            return here.parts[-1]

        @sw.step
        def kept(): return ROOT.name

        @sw.step
        def current(): return os.path.basename(os.getcwd())

        @sw.step
        def other(): return (Path(__file__).parent / "data").name

        @sw.pipeline
        def main(): return direct(), kept(), current(), other()
    """
    checkout("exp001", pipeline).run()
    second = checkout("exp002", pipeline).run()
    assert second["result"] == ["exp002"] * 3 + ["data"] and second.statuses["other"] == "reused"
