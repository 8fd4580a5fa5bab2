"""Stepwell harms no file of the user's, and no record of a run that has succeeded."""

import json

import pytest
from support.faulty import contents, stored
from support.projects import wait_until


def test_get_harms_nothing_at_its_destination(project):
    project.pipeline("""
        @sw.step
        def train():
            for name in "ab":
                (sw.context().output_dir / name).write_text(name * 5000)

        @sw.pipeline
        def main(data: sw.File = sw.File("in.csv")):
            train()
            return data
    """)
    data = project.write("in.csv", "precious")
    project.run()
    for flags in [], ["--force"]:
        project.cli("get", "-o", ".", *flags)
        assert data.read_text() == "precious"
    data.write_text("corrected")
    assert "has changed" in project.cli("get", "-o", ".", "--force", code=2).stderr
    assert data.read_text() == "corrected"

    project.write("out/a", "mine").chmod(0o600)
    (project.root / "out/b").symlink_to(data)
    (damaged,) = (path for path in stored(project, "objects") if path.read_bytes()[:2] == b"bb")
    damaged.write_bytes(bytes(5000))
    project.cli("get", "train", "-o", "out", "--force", code=2)
    assert contents(project.root / "out") == {"a": b"mine", "b": b"corrected"}
    project.run()
    project.cli("get", "train", "-o", "out", "--force")
    saved = {"a": b"a" * 5000, "b": b"b" * 5000, "value.json": b"null"}
    assert contents(project.root / "out") == saved
    assert (project.root / "out/a").stat().st_mode & 0o777 == 0o600
    assert data.read_text() == "corrected"


def test_a_run_has_one_driver_and_never_changes_once_it_has_succeeded(project):
    project.pipeline("""
        @sw.step
        def train():
            executed("train")
            assert os.path.exists("mended")
            while not os.path.exists("go"):
                time.sleep(0.02)
            return "old"

        @sw.pipeline
        def main(): return train()
    """)
    project.run(code=1)
    project.executions()
    project.write("mended", "")
    drivers = [project.start("resume", "--json") for _ in range(3)]
    wait_until(lambda: sum(driver.poll() is not None for driver in drivers) == 2)
    project.write("go", "")
    outputs = [driver.communicate() for driver in drivers]
    assert sorted(driver.returncode for driver in drivers) == [0, 2, 2]
    assert sum("still has its driver" in errors for _, errors in outputs) == 2
    assert project.executions() == {"train": 1}

    project.edit("pipeline.py", '"old"', '"newer"')
    before = contents(project.root / ".stepwell")
    again = project.cli("resume", "--json")
    assert json.loads(again.stdout)["result"] == "old" and "has succeeded" in again.stderr
    assert contents(project.root / ".stepwell") == before


@pytest.mark.parametrize("store", ["data", "..", "link/.stepwell"])
def test_a_store_among_the_data_hides_no_read(project, store):
    project.pipeline("""
        from glob import glob

        def texts(folder):
            paths = glob(f"{folder}/**/*.csv", recursive=True)
            return sorted(Path(path).read_text() for path in paths)

        @sw.step
        def read(): return texts("data")

        @sw.step
        def given(folder): return texts(os.fspath(folder))

        @sw.pipeline
        def main(): return read(), given(sw.Dir("data"))
    """)
    project.write("data/in.csv", "1")
    (project.root / "link").mkdir()
    (project.root / "link/.stepwell").symlink_to("../data")
    project.run("--store", store)
    assert set(project.run("--store", store).statuses.values()) == {"reused"}
    project.write("data/in.csv", "2")
    assert project.run("--store", store)["result"] == [["2"], ["2"]]
    project.write("data/runs/monday.csv", "3")
    assert project.run("--store", store)["result"] == [["2", "3"]] * 2


def test_data_that_comes_to_lie_among_the_step_folders_hides_no_read(project):
    project.pipeline("""
        @sw.step
        def copy():
            os.makedirs("data/runs", exist_ok=True)
            Path("data/runs/a.csv").write_text(Path("data/in.csv").read_text())

        @sw.step
        def read(): return [path.read_text() for path in Path("data/runs").glob("*.csv")]

        @sw.pipeline
        def main(copies: bool = False): return read.options(after=[copy()] if copies else [])()
    """)
    project.write("data/in.csv", "1")
    project.write("stepwell.yaml", "store: data")
    assert project.run("-p", "copies=true")["result"] == ["1"]
    project.write("data/in.csv", "2")
    assert project.run("-p", "copies=true")["result"] == ["2"]
    (project.root / "data/runs/a.csv").unlink()
    assert project.run()["result"] == []
    assert project.run().statuses == {"read": "reused"}
    project.write("data/runs/b.csv", "3")
    assert project.run()["result"] == ["3"]


def test_a_file_that_another_run_puts_back_is_not_stored_with_a_running_step(project):
    project.pipeline("""
        @sw.step
        def train(alpha):
            Path("model.txt").write_text(str(alpha))
            while alpha == 1 and not os.path.exists(os.environ["GO"]):
                time.sleep(0.02)

        @sw.pipeline
        def main(alpha: int): train(alpha)
    """)
    model, go = project.root / "model.txt", project.root.parent / "go"
    project.env["GO"] = str(go)
    project.run("-p", "alpha=2")
    with project.start("run", "pipeline.py", "-p", "alpha=1") as slow:
        wait_until(lambda: model.read_text() == "1")
        model.unlink()
        assert project.run("-p", "alpha=2").statuses == {"train": "reused"}
        go.touch()
        assert "wrote model.txt at the same time" in slow.communicate()[1]
    model.unlink()
    project.run("-p", "alpha=1")
    assert model.read_text() == "1"


def test_a_folder_that_holds_the_store_has_not_changed_by_this_runs_step_folders(project):
    project.pipeline("""
        @sw.step
        def first(): print("a line for its log")

        @sw.step
        def read(folder, _): return Path(folder, "in.csv").read_text()

        @sw.pipeline
        def main(): return read(sw.Dir("data"), first())
    """)
    project.write("data/in.csv", "1")
    project.write("stepwell.yaml", "store: data/store\nlayout: '{run_id}/{step_id}'")
    project.run()
    assert project.run().statuses == {"first": "reused", "read": "reused"}


def test_the_projects_own_folder_is_refused_as_a_store(project):
    project.pipeline("@sw.pipeline\ndef main(): return 1")
    assert "project's own folder" in project.cli("run", "pipeline.py", "--store=.", code=2).stderr
    assert not (project.root / "_store").exists()


def test_a_step_that_loads_from_a_step_folder_runs_again_after_an_edit_there(project):
    project.pipeline("""
        @sw.step
        def train(start):
            weights = Path(start).read_text() if start else ""
            (sw.context().output_dir / "model.txt").write_text(weights + "w")
            return weights, len(list(Path().rglob("*.py")))

        @sw.pipeline
        def main(start: str = ""): return train(start)
    """)
    model = project.run().folder("train") / "model.txt"
    assert project.run("-p", f"start={model}")["result"] == ["w", 1]
    assert project.run("-p", f"start={model}").statuses == {"train": "reused"}
    model.write_text("edited")
    assert project.run("-p", f"start={model}")["result"] == ["edited", 1]


def test_a_step_folders_file_has_not_changed_because_a_reused_step_links_to_it(project):
    project.pipeline("""
        def load(path, name):
            size = len(Path(path).read_bytes())
            Path(f"../{name}").touch()
            while not os.path.exists("../linked"):
                time.sleep(0.02)
            return size

        @sw.step
        def pretrain(): (sw.context().output_dir / "model.bin").write_bytes(b"M" * 100_000)

        @sw.step
        def given(model: sw.File): return load(model, "given")

        @sw.step
        def opened(path: str): return load(path, "opened")

        @sw.pipeline
        def main(model: str = ""):
            return (given(sw.File(model)), opened(model)) if model else pretrain()
    """)
    model, outside = project.run().folder("pretrain") / "model.bin", project.root.parent
    with project.start("run", "pipeline.py", "-j", "2", "-p", f"model={model}") as tuning:
        wait_until(lambda: (outside / "given").exists() and (outside / "opened").exists())
        assert (project.run().folder("pretrain") / "model.bin").samefile(model)
        (outside / "linked").touch()
        assert "model.bin changed" not in tuning.communicate()[1]
    assert tuning.returncode == 0
