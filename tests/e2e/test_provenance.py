"""A run says what made it, its files lead back to it, and its code can be had again."""

import json
import shutil
import sys
from pathlib import Path

import pytest

slow = pytest.mark.slow

MODEL = """
import json
FACTOR = json.load(open("settings.json"))["factor"]

class Model:
    def __init__(self, weight):
        self.weight = weight

    def predict(self, x):
        import helpers
        return helpers.shift(self.weight * x * FACTOR)
"""
PIPELINE = """
from model import Model

@sw.step
def load(data: sw.File):
    return int(data.read_text())

@sw.step
def train(number, rate):
    Path("out").mkdir(exist_ok=True)
    Path("out/weights.txt").write_text(f"weights {number * rate}")
    sw.log_metric("score", number * rate)
    return Model(number * rate)

@sw.pipeline
def main(rate: int = 1):
    return train(load(sw.File("data.txt")), rate)
"""
TOKEN = "ghp_" + "a1B2" * 9


def git(project, *words):
    identity = "-c", "user.name=A", "-c", "user.email=a@example.invalid"
    return project.call("git", *identity, *words).stdout.strip()


@pytest.fixture
def project(project):
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    project.pipeline(PIPELINE), project.write("model.py", MODEL)
    project.write("settings.json", '{"factor": 10}'), project.write("old.py", "")
    project.write("data.txt", "3"), project.write(".gitignore", "data.txt\nout\n__pycache__\n")
    (
        git(project, "init", "-q", "-b", "work"),
        git(project, "add", "."),
        git(project, "commit", "-m", "a"),
    )
    git(project, "remote", "add", "origin", f"file://me:{TOKEN}@localhost/absent.git")
    project.write("helpers.py", "def shift(x):\n    return x + 1\n")
    return project


def elsewhere(project, lines, **options):
    """Run some Python in a folder that has nothing of the project."""
    (folder := project.root.parent / "serving").mkdir(exist_ok=True)
    start = f"import stepwell as sw; STORE = {str(project.root / '.stepwell')!r}\n"
    return project.call(sys.executable, "-c", start + lines, cwd=folder, **options)


def stored_with(project, secret):
    files = (each for each in (project.root / ".stepwell").rglob("*") if each.is_file())
    return [each for each in files if secret.encode() in each.read_bytes()]


def test_a_run_has_its_provenance_and_a_commit_costs_no_reuse(project):
    first = project.run("-p", "rate=2")
    assert first["provenance"] | {"python": "", "libraries": {}} == {
        "command": "stepwell run pipeline.py --json -p rate=2",
        "commit": git(project, "rev-parse", "HEAD"),
        "branch": "work",
        "remote": "file://localhost/absent.git",
        "changes": ["helpers.py"],
        "python": "",
        "libraries": {},
        "packages": {},
    }
    assert first.step("train")["cpu_seconds"] > 0
    assert first.step("train")["peak_bytes"] > 1 << 20
    git(project, "add", "."), git(project, "commit", "-m", "b")
    second = project.run("-p", "rate=2")
    assert set(second.statuses.values()) == {"reused"}
    assert second["provenance"]["changes"] == []
    assert git(project, "rev-parse", "--short=10", "HEAD") in project.cli("show").stdout
    assert not stored_with(project, TOKEN)


@slow
def test_the_usage_of_a_step_includes_its_children(project):
    project.pipeline("""
        import subprocess
        WORK = "import time; b = b'x' * (300 << 20)\\nwhile time.process_time() < 0.4: pass"

        @sw.step
        def heavy():
            subprocess.run([sys.executable, "-c", WORK])

        @sw.step
        def idle(_):
            time.sleep(0.4)

        @sw.pipeline
        def main():
            idle(heavy())
    """)
    heavy, idle = project.run()["steps"]
    assert heavy["cpu_seconds"] >= 0.4 > idle["cpu_seconds"]
    assert heavy["peak_bytes"] > 300 << 20 > idle["peak_bytes"]


@slow
def test_a_copy_of_a_file_leads_back_through_commands_and_steps_to_its_sources(project):
    maker, _ = project.run("-p", "rate=2"), project.run("-p", "rate=2")
    project.cli("exec", "--", "sh", "-c", "rev out/weights.txt > packed.txt")
    project.run("-p", "rate=5")
    shutil.move(project.root / "packed.txt", copy := project.root.parent / "served.bin")
    found = project.json("origin", copy)
    assert [step["step"] for step in found["steps"]] == ["sh", "train", "load"]
    _, train, load = found["steps"]
    assert (found["name"], train["run"], train["params"]) == (
        "packed.txt",
        maker["id"],
        {"rate": 2},
    )
    assert train["provenance"]["commit"] == git(project, "rev-parse", "HEAD")
    assert [each["path"] for each in load["data"]] == ["data.txt"]
    assert "data.txt: a source" in project.cli("origin", copy).stdout
    assert "No run" in project.cli("origin", "data.txt", code=1).stderr


@slow
def test_get_serves_what_a_step_wrote_into_the_project_though_its_result_was_replaced(project):
    project.edit("pipeline.py", "weights {number * rate}", "{os.urandom(8).hex()}")
    first, weights = project.run(), (project.root / "out/weights.txt").read_text()
    project.run("--no-cache"), project.cli("gc")
    assert project.cli("get", first["id"], "train", "out/weights.txt").stdout == weights
    project.cli("get", first["id"], "train", "-o", "saved")
    for name in ("out/weights.txt", "value.pkl"):
        assert project.json("origin", f"saved/{name}")["step"] == "train"


@slow
@pytest.mark.parametrize("has_git", [True, False])
def test_a_checkout_has_the_code_of_that_run_and_its_command_repeats_it(project, has_git):
    (project.root / "old.py").unlink()
    project.edit("model.py", "x * FACTOR", "x * FACTOR * 2")
    project.write("conf/new.yaml", "rate: 4\n"), project.write(".env", "API_TOKEN=zq81-zq81-zq81")
    project.write("tools/up.py", f"TOKEN = '{TOKEN}'\n")
    if not has_git:
        shutil.rmtree(project.root / ".git")
    run = project.run("--params-file", "conf/new.yaml")
    names = ["model.py", "helpers.py", "pipeline.py", "settings.json", "conf/new.yaml"]
    before = {name: (project.root / name).read_bytes() for name in names}
    project.write("model.py", "gone"), project.write("helpers.py", "gone"), project.cli("gc")
    done = project.json("checkout", run["id"], folder := project.root.parent / "then")
    assert {name: (folder / name).read_bytes() for name in names} == before
    assert not (folder / "old.py").exists()
    assert (bool(done["commit"]), done["blanked"]) == (has_git, ["tools/up.py"])
    [data] = done["data"]
    assert data == {"name": "data.txt", "state": "missing", "copy": str(project.root / "data.txt")}
    shutil.copy(data["copy"], folder)
    repeated = json.loads(project.call("sh", "-c", done["command"] + " --json").stdout)
    assert repeated["metrics"] == run["metrics"] == {"train": {"score": 12}}
    assert not stored_with(project, TOKEN) + stored_with(project, "zq81-zq81")
    assert "isn't an empty folder" in project.cli("checkout", "latest", folder, code=2).stderr


def test_a_labelled_model_behaves_as_it_did_beside_a_newer_one(project):
    old = project.run()
    project.edit("model.py", "x * FACTOR", "x * FACTOR * 100")
    project.edit("helpers.py", "+ 1", "+ 2"), project.write("settings.json", '{"factor": 20}')
    project.run()
    project.cli("label", old["id"], "stage=prod")
    code = """
models = sw.get_run(labels={"stage": "prod"}, store=STORE).result, sw.get_run(store=STORE).result
print([each.predict(1) for each in models])
"""
    assert elsewhere(project, code).stdout == "[31, 6002]\n"
    here = "import stepwell as sw, model; old, new = (e.result for e in reversed(sw.runs()))"
    here += "; print(old.predict(1), isinstance(new, model.Model))"
    assert project.call(sys.executable, "-c", here).stdout == "31 True\n"


@slow
def test_a_class_of_a_script_loads_without_running_the_script(project):
    project.pipeline("""
        import helpers
        SCALE = int(sys.argv[1])

        class Model:
            def predict(self, x):
                return helpers.shift(x * SCALE)

        @sw.step
        def train():
            return Model()

        @sw.pipeline
        def main():
            return train()

        sw.run(main)
        assert type(sw.get_run().result) is Model
    """)
    project.call(sys.executable, "pipeline.py", "7")
    project.write("helpers.py", "gone")
    assert elsewhere(project, "print(sw.get_run(store=STORE).result.predict(2))").stdout == "15\n"


@slow
def test_a_library_whose_version_differs_is_named(project):
    site = project.root.parent / "site-packages"
    project.env["PYTHONPATH"] = str(site)
    project.write("../site-packages/kit.py", "class Box: pass")
    project.write("../site-packages/kit-1.dist-info/METADATA", "Name: kit\nVersion: 1.0\n")
    project.pipeline("""
        import kit

        @sw.pipeline
        def main():
            return sw.step(lambda: kit.Box(), name="make")()
    """)
    assert project.run()["provenance"]["libraries"] == {"kit": "1.0"}
    project.write("../site-packages/kit-1.dist-info/METADATA", "Name: kit\nVersion: 2.0\n")
    assert "kit 1.0 (here 2.0)" in elsewhere(project, "sw.get_run(store=STORE).result").stderr
    assert "kit: 1.0 then, 2.0 now" in project.cli("checkout", "latest", "../then").stdout
    shutil.rmtree(site)
    failed = elsewhere(project, "sw.get_run(store=STORE).result", code=1)
    assert "kit 1.0 (here missing)" in failed.stderr


@slow
def test_runs_are_found_by_their_metrics_and_labels(project):
    ids = [project.run("-p", f"rate={rate}")["id"] for rate in (2, 10, 1)]

    def listed(*flags):
        return [ids.index(run["id"]) for run in project.json("runs", *flags)]

    assert listed("--sort", "-train.score") == [1, 0, 2]
    assert listed("--sort", "score", "--where", "rate>1", "-n", "1") == [0]
    assert "rate=10" in (table := project.cli("runs").stdout)
    assert "train.score=30" in table
    assert "Did you mean 'score'" in project.cli("runs", "--sort", "scor", code=2).stderr
    code = "print(sw.runs(store=STORE, sort='-score').to_frame()['metrics.train.score'].tolist())"
    assert elsewhere(project, code).stdout == "[30, 6, 3]\n"

    project.cli("label", ids[1], "stage=prod")
    assert "still means the newer run" in project.cli("label", ids[0], "stage=prod").stderr
    assert project.json("show", "stage=prod")["id"] == ids[1]
    project.cli("label", "stage=prod", "--remove", "stage")
    assert project.cli("get", "stage=prod", "train", "out/weights.txt").stdout == "weights 6"
    history = project.json("label", ids[1])["history"]
    assert [change["labels"] for change in history] == [{"stage": "prod"}, {"stage": None}]
    project.cli("gc", "--older-than", "0", "--keep-label", "stage=prod")
    assert listed() == listed("--label", "stage=prod") == [0]
    assert elsewhere(project, "print(sw.get_run(store=STORE).result.predict(1))").stdout == "61\n"
    project.cli("verify")


@slow
def test_a_class_of_a_computed_import_keeps_its_code_and_its_files(project):
    project.write("models/__init__.py", ""), project.write("models/k.txt", "2")
    project.write(
        "models/linear.py",
        """
        from pathlib import Path

        class Model:
            def predict(self, x): return x * int(Path(__file__).with_name("k.txt").read_text())
        """,
    )
    project.pipeline("""
        import importlib

        @sw.step
        def train(name): return importlib.import_module(f"models.{name}").Model()

        @sw.pipeline
        def main(): return train("linear")
    """)
    git(project, "add", "."), git(project, "commit", "-m", "b")
    project.run(), project.run()
    project.write("models/k.txt", "100")
    lines = "import stepwell as sw; print(sw.get_run().result.predict(1))"
    assert project.call(sys.executable, "-c", lines).stdout == "2\n"
    assert elsewhere(project, "print(sw.get_run(store=STORE).result.predict(1))").stdout == "2\n"


@slow
def test_the_origin_of_a_reused_step_lies_in_the_run_that_made_it(project):
    first = project.run()["id"]
    project.write("data.txt", "03")
    assert project.run().statuses == {"load": "ran", "train": "reused"}
    project.cli("exec", "--", "cp", "out/weights.txt", "shipped.txt")
    steps = project.json("origin", "shipped.txt")["steps"]
    assert [each["id"] for each in steps] == [f"{first}/train", f"{first}/load"]


@slow
def test_what_git_ignores_keeps_its_tokens_out_of_the_store(project):
    project.write(".gitignore", "local.*\ndata.txt")
    (
        project.write("local.json", '{"a": "Zq81LmNvA7x3Pq"}'),
        project.write("local.py", 'B = "Hj72kLq0WmZ4"'),
    )
    project.write("Dockerfile", "ENV DB_PASSWORD Dock3rSecr3t11")
    project.edit("model.py", "import json\n", "import json, local\nopen('local.json').read()\n")
    project.run()
    for secret in "Zq81LmNvA7x3Pq", "Hj72kLq0WmZ4", "Dock3rSecr3t11":
        assert stored_with(project, secret) == []


def test_a_model_is_promoted_traced_and_loaded_from_a_bucket(project, bucket):
    project.env |= bucket.env | {"STEPWELL_STORE": bucket.url}
    first = project.run("-p", "rate=2")
    project.cli("label", first["id"], "stage=prod")
    assert first["id"] in project.cli("origin", "out/weights.txt").stdout
    project.edit("model.py", "x * FACTOR", "x")
    project.run()
    shutil.rmtree(project.env["XDG_CACHE_HOME"])
    found = f"sw.get_run(labels={{'stage': 'prod'}}, store={bucket.url!r})"
    assert elsewhere(project, f"print({found}.result.predict(1))").stdout == "61\n"
    project.cli("checkout", "stage=prod", "../again")
    assert (project.root.parent / "again/model.py").read_text().strip() == MODEL.strip()
    assert project.json("verify")["ok"]
