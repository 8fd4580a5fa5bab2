"""What a training pipeline may count on from reuse."""

import json
import os
from pathlib import Path

import pytest

TRAINING = """
    @sw.step
    def load(data: sw.File):
        executed("load")
        return int(data.read_text())

    @sw.step
    def train(rows):
        executed("train")
        print("fitting")
        for loss in (3.0, 2.0, 1.0):
            sw.log_metric("loss", loss * rows)
        (sw.context().output_dir / "model.txt").write_text("weights")
        return rows * 2

    @sw.step(cache=False)
    def evaluate(model): return sw.context().metrics["train"]["loss"]

    @sw.step
    def register(model): return sw.context().labels.get("build")

    @sw.pipeline
    def main():
        model = train(load(sw.File("data.txt")))
        return {"model": model, "loss": evaluate(model), "build": register(model)}
"""


@pytest.fixture
def first(project):
    project.write("data.txt", "5")
    project.pipeline(TRAINING)
    run = project.run("--label", "build=1")
    assert project.executions() == {"load": 1, "train": 1}
    return run


def test_a_new_label_costs_no_reuse_and_can_be_read(project, first):
    run = project.run("--label", "build=2")
    assert project.executions() == {}
    assert (first["result"]["build"], run["result"]["build"]) == ("1", "2")
    assert run["labels"] == {"build": "2"}


def test_editing_one_step_leaves_its_neighbours_reused(project, first):
    project.edit("pipeline.py", "rows * 2", "rows * 3")
    project.edit("pipeline.py", "import os,", "# Everything moves down.\nimport os,")
    project.write("neighbour.py", "print('new')")
    assert project.run()["result"]["model"] == 15
    assert project.executions() == {"train": 1}


def test_new_content_at_the_same_path_runs_the_step_again(project, first):
    before = (project.root / "data.txt").stat()
    os.utime(project.write("data.txt", "6"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.run()["result"]["model"] == 12
    assert project.executions() == {"load": 1, "train": 1}


def test_a_reused_step_gives_its_metrics_log_and_files_to_the_new_run(project, first):
    run = project.run()
    assert (run.statuses["train"], run.statuses["evaluate"]) == ("reused", "ran")
    assert run["result"]["loss"] == run.step("train")["metrics"]["loss"] == 5
    folder = run.folder("train")
    assert folder == project.root / ".stepwell/runs/main" / run["id"] / "train"
    assert (folder / "log.txt").read_text() == project.cli("logs", "train").stdout == "fitting\n"
    assert (folder / "model.txt").read_text() == "weights"
    described = json.loads((folder / "step.json").read_text())
    assert (described["run_id"], described["origin"]["run_id"]) == (run["id"], first["id"])
    assert described["series"] == {"loss": [[0, 15], [1, 10], [2, 5]]}


def test_every_way_to_force_a_run_works_in_maps_and_dynamic_pipelines(project):
    project.pipeline("""
        @sw.step
        def plain(n): executed("plain")
        @sw.step(cache=True, max_age="1d")
        def trusted(n): executed("trusted")
        @sw.step(cache=False)
        def never(n): executed("never")
        @sw.step(cache=True, max_age="P0D")
        def ageless(n): executed("ageless")

        def calls(n):
            for step in (plain, trusted, never, ageless):
                step(n)
                step.map([n + 1, n + 2])

        @sw.pipeline(dynamic=True)
        def later(n): calls(n)

        @sw.pipeline
        def main():
            calls(0)
            later(10)
    """)
    always = {"never": 6, "ageless": 6}
    for flags, more in [
        ([], {"plain": 6, "trusted": 6}),
        ([], {}),
        (["--refresh", "trusted"], {"trusted": 6}),
        (["--refresh", "plain-4"], {"plain": 2}),
        (["--no-cache"], {"plain": 6, "trusted": 6}),
    ]:
        project.run(*flags)
        assert project.executions() == always | more


def test_a_refreshed_result_replaces_the_stored_one(project):
    project.pipeline("""
        @sw.step
        def draw(): return os.urandom(8).hex()
        @sw.pipeline
        def main(): return draw()
    """)
    old, new, again = (project.run(*f)["result"] for f in ([], ["--refresh", "draw"], []))
    assert old != new == again


def test_every_step_knows_its_identity_and_has_its_folder(project):
    project.pipeline("""
        @sw.step
        def whoami():
            c = sw.context()
            return [c.run_id, c.step_id, c.step_name, c.experiment, c.output_url]
        @sw.step
        def plain(): return 1

        @sw.pipeline
        def nightly():
            plain()
            return whoami(), whoami()
    """)
    first = project.run()
    assert first.folder("plain") == project.root / f".stepwell/runs/nightly/{first['id']}/plain"
    project.write("stepwell.yaml", 'layout: "by-step/{step_id}/{experiment}-{run_id}"')
    run = project.run("--experiment", "trial 2")
    assert run.statuses["plain"] == "reused"
    for step in ("whoami", "whoami-2", "plain"):
        folder = project.root / f".stepwell/by-step/{step}/trial 2-{run['id']}"
        described = json.loads((folder / "step.json").read_text())
        assert run.folder(step) == folder
        assert (described["run_id"], described["step_id"]) == (run["id"], step)
    assert run["result"] == [
        [run["id"], step, "whoami", "trial 2", str(run.folder(step))]
        for step in ("whoami", "whoami-2")
    ]


def test_a_step_cannot_damage_the_store_or_another_steps_input(project):
    project.pipeline("""
        @sw.step
        def make():
            out = sw.context().output_dir
            (out / "a.txt").write_text("good")
            return [1], sw.File(out / "a.txt"), sw.Dir(out)

        def seen(rows, file, folder):
            return [*rows, file.read_text(), *(path.read_text() for path in folder.iterdir())]

        @sw.step(cache=False)
        def vandal(_, made):
            rows, file, folder = made
            before = seen(*made)
            rows.append(2)
            with open(file, "r+") as opened:
                opened.write("BAD!")
            (folder / "a.txt").write_text("BAD!")
            (folder / "extra.txt").write_text("BAD!")
            return before

        @sw.step(cache=False)
        def reader(made): return seen(*made)

        @sw.pipeline
        def main():
            made = make()
            damage = vandal.map(range(6), made=made)
            return [damage, [reader.options(after=[damage])(made)]]
    """)
    for status in ("ran", "reused"):
        run = project.run()
        assert run.statuses["make"] == status
        assert run["result"] == [[[1, "good", "good"]] * count for count in (6, 1)]
        copy = Path(run.folder("make"), "a.txt")
        assert copy.read_text() == "good"
        copy.chmod(0o644)
        copy.write_text("BAD!")


def test_a_plain_path_into_the_output_folder_works_and_damage_to_it_does_not_last(project):
    project.pipeline("""
        @sw.step
        def make():
            path = sw.context().output_dir / "model.txt"
            path.write_text("good")
            return path

        @sw.step(cache=False)
        def vandal(path):
            before = path.read_text()
            path.write_text("BAD!")
            return before

        @sw.pipeline
        def main(): return vandal(make())
    """)
    for _ in range(2):
        assert project.run()["result"] == "good"
