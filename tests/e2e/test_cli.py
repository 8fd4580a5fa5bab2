"""The commands around `run`."""

import re

import click
import pytest
from support.projects import STEPWELL, Project, wait_until

import stepwell
from stepwell.cli.main import cli


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A project with two runs, which the tests only read."""
    project = Project(tmp_path_factory.mktemp("history") / "project")
    project.pipeline("""
        @sw.step
        def train(alpha):
            print("fitting with", alpha)
            sw.log_metric("mse", 1 / alpha)
            (sw.context().output_dir / "plots").mkdir()
            (sw.context().output_dir / "plots/loss.svg").write_text("<svg/>")
            return {"alpha": alpha}

        class Model:
            def __setstate__(self, state): executed("unpickled")

        @sw.step
        def export(item):
            (sw.context().output_dir / "item.txt").write_text(item)
            model = Model()
            model.weights = [1]
            return model

        @sw.pipeline
        def main(alpha: float):
            export.map(["a", "b"])
            return train(alpha)
    """)
    failed = project.run("-p", "alpha=0", "--label", "build=1", code=1)
    good = project.run("-p", "alpha=2", "--label", "build=2", "--experiment", "tuning")
    return project, failed, good


def test_version(project):
    assert project.cli("--version").stdout == f"stepwell {stepwell.__version__}\n"


def test_a_file_in_place_of_a_command_gets_the_command(project):
    project.write("my pipeline.py", "")
    assert "stepwell run 'my pipeline.py:b'" in project.cli("my pipeline.py:b", code=2).stderr


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("version", "Did you mean '--version'?"),
        ("run pipeline.py -p a=1 b=2", "as in -p b=2."),
        ("plan pipeline.py nightly", "FILE:PIPELINE"),
        ("gc --older-than 30", "Write it like 30d."),
        ("gc --max-size 1.5", "Write it like 1.5GB."),
        ("gc --older-than 1month", '"7d" or "P30D".'),
    ],
)
def test_a_slip_on_the_command_line_gets_its_remedy(words, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((stepwell.UsageError, click.UsageError), match=re.escape(remedy)):
        cli.main(words.split(), standalone_mode=False)


def test_init_writes_a_project_that_runs_and_keeps_what_exists(project):
    project.cli("init", "new one")
    assert project.cli("run", "new one/pipeline.py").stdout == "55\n"
    assert (project.root / "new one/.stepwell/.gitignore").read_text() == "*\n"
    project.write("new one/pipeline.py", "mine")
    assert project.json("init", "new one")["created"] == []
    assert (project.root / "new one/pipeline.py").read_text() == "mine"


def test_check_runs_nothing(history):
    project, *_ = history
    checked = project.json("check", "pipeline.py", "-p", "alpha=3")
    assert [step["id"] for step in checked["steps"]] == ["export", "train"]
    refused = project.json("check", "pipeline.py", code=2)
    assert refused["ok"] is False
    assert "-p alpha=VALUE" in refused["error"]["hint"]
    assert len(project.json("runs")) == 2


def test_runs_are_filtered(history):
    project, failed, good = history

    def listed(*flags):
        return [run["id"] for run in project.json("runs", *flags)]

    assert listed() == [good["id"], failed["id"]]
    assert listed("--experiment", "tuning") == [good["id"]]
    assert listed("--status", "failed") == listed("--label", "build=1") == [failed["id"]]
    assert listed("--status", "failed", "--label", "build=2") == []
    row = project.cli("runs").stdout.splitlines()[1].split()
    assert row[:3] == [good["id"], "succeeded", "tuning"]
    assert {"build=2", "train.mse=0.5"} <= set(row)


def test_show_gives_what_run_gave(history):
    project, failed, good = history
    assert project.json("show", "latest") == good
    assert project.json("show", failed["id"][:7]) == failed
    assert "ZeroDivisionError" in project.cli("show", failed["id"]).stdout
    assert "mse=0.5" in project.cli("show").stdout
    assert "nope" in project.cli("show", "nope", code=2).stderr
    assert project.executions() == {}


def test_logs_of_one_step_or_all(history):
    project, failed, _ = history
    assert project.cli("logs", "latest", "train").stdout == "fitting with 2.0\n"
    assert project.cli("logs", failed["id"]).stdout.startswith("train | fitting with 0.0\n")
    assert "Did you mean 'train'?" in project.cli("logs", "latest", "trian", code=2).stderr


def test_get_prints_and_saves_without_unpickling(history, tmp_path):
    project, failed, _ = history
    assert project.json("get", "latest", "train")["result"] == {"alpha": 2}
    assert project.cli("get", "latest", "train", "plots/loss.svg").stdout == "<svg/>"
    assert project.cli("get", "train", "plots/loss.svg").stdout == "<svg/>"
    project.cli("get", "latest", "train", "-o", tmp_path)
    (tmp_path / "plots/loss.svg").write_text("mine")
    assert "--force" in project.cli("get", "train", "-o", tmp_path, code=2).stderr
    project.cli("get", "export", "-o", tmp_path / "map")
    assert (tmp_path / "map/items/1/item.txt").read_text() == "b"
    assert (tmp_path / "map/value/0.pkl").exists()
    assert "'train' is failed" in project.cli("get", failed["id"], "train", code=2).stderr
    assert project.executions() == {}


def test_bash_completes_commands_options_runs_and_steps(history):
    project, *_ = history
    script = """
        eval "$(stepwell completion bash)"
        for line in "sh" "run --ref" "show lat" "logs latest tr"; do
          COMP_WORDS=(stepwell $line) COMPREPLY=()
          COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
          _stepwell_completion stepwell
          echo "${COMPREPLY[@]}"
        done
    """
    path = f"{STEPWELL[0].removesuffix('/stepwell')}:{project.env['PATH']}"
    done = project.call("bash", "-c", script, env={"PATH": path})
    assert done.stdout.splitlines() == ["show", "--refresh", "latest", "train"]


def test_logs_follow_a_run_until_it_ends(project):
    project.pipeline("""
        @sw.step(timeout="60s")
        def train():
            print("epoch 1")
            executed("train")
            while not os.path.exists("seen"):
                time.sleep(0.01)
            print("epoch 2")

        @sw.pipeline
        def main(): train()
    """)
    with project.start("run", "pipeline.py") as run:
        wait_until(project.executions)
        with project.start("logs", "latest", "train", "--follow") as follower:
            assert follower.stdout.readline() == "epoch 1\n"
            assert project.json("show")["status"] == "running"
            (project.root / "seen").touch()
            assert follower.stdout.read() == "epoch 2\n"
        run.communicate()
    assert (run.returncode, follower.returncode) == (0, 0)
