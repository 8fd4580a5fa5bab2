"""Routing, local budgets, and control of a run from outside."""

import json
import signal
import sys

import pytest
from support.projects import is_running, wait_until

from stepwell.backends.local.target import usable_cores

TAGGED = """
    @sw.step(tags=["gpu"])
    def train(number):
        executed("train")
        return number + 1

    @sw.step
    def report(numbers):
        return sum(numbers)

    @sw.pipeline
    def main():
        return report(train.map([1, 2]))
"""
WAITING = """
    @sw.step(cache=False)
    def first():
        executed("first")
        return os.getpid()

    @sw.step
    def waits(pid, note):
        saved = sw.context().checkpoint_dir / "seen"
        executed(f"waits {saved.exists()}")
        saved.touch()
        Path("pid").write_text(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.02)
        return note

    @sw.pipeline
    def main(note: str = "plain"):
        return waits(first(), note)
"""


def step_process(project):
    marker = project.root / "pid"
    return int(wait_until(lambda: marker.exists() and marker.read_text()))


def test_a_step_that_only_a_dynamic_pipeline_calls_is_checked_too(project):
    project.write("stepwell.yaml", "compute: {gpu: {}}")
    project.pipeline("""
        @sw.step(tags=["gpuu"])
        def train(): ...

        @sw.pipeline(dynamic=True)
        def main():
            train()
    """)
    for command in ("check", "run"):
        errors = project.cli(command, "pipeline.py", code=2).stderr
        assert "'train' has the tag 'gpuu'" in errors and "Did you mean 'gpu'" in errors
    assert not (project.root / ".stepwell").exists()


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ({"gpus": 3}, "asks for 3 GPUs, and this machine shows 2"),
        ({"cpus": 4096}, "can't be scheduled"),
        ({"memory": "900Ti"}, "can't be scheduled"),
        ({"python": "/no/python"}, "there is no Python at"),
    ],
)
def test_a_target_that_cannot_work_is_refused_first(project, target, words):
    project.pipeline(TAGGED)
    project.write("stepwell.yaml", f"compute:\n  gpu: {json.dumps(target)}")
    errors = project.cli("run", "pipeline.py", code=2, env={"CUDA_VISIBLE_DEVICES": "0,1"}).stderr
    assert "stepwell.yaml:2" in errors and words in errors
    assert not (project.root / ".stepwell").exists()


@pytest.mark.slow
def test_moving_a_step_keeps_its_results_and_is_shown(project):
    project.pipeline(TAGGED)
    project.write("stepwell.yaml", "profiles: {other: {compute: {gpu: {env: {UNREAD: 1}}}}}")
    assert project.run().step("train")["target"] == "__default__"
    moved = project.run("--profile", "other")
    assert (moved.step("train")["target"], moved.statuses["train"]) == ("gpu", "reused")
    assert project.executions() == {"train": 2}
    shown = "pipeline.py", "--profile", "other"
    assert "train   reused  gpu: local" in project.cli("plan", *shown).stdout
    assert "report       local       <- train" in project.cli("graph", *shown).stdout
    project.edit("stepwell.yaml", "env: {UNREAD: 1}", "cpus: 4096")  # drawing checks no target
    mermaid = project.cli("graph", *shown, "--format", "mermaid").stdout
    assert 'n0[["train (map)<br/>gpu: local"]]' in mermaid and "n0 --> n1" in mermaid
    assert '"train" -> "report";' in project.cli("graph", *shown, "--format", "dot").stdout


@pytest.mark.slow
def test_a_targets_variables_count_in_the_step_and_at_import(project):
    project.pipeline("""
        MODE = os.environ.get("MODE", "none")

        @sw.step
        def at_import():
            executed("at_import")
            return MODE

        @sw.step
        def inside():
            executed("inside")
            return os.environ.get("MODE")

        @sw.pipeline
        def main():
            return [at_import(), inside()]
    """)
    assert project.run()["result"] == ["none", None]
    project.write("stepwell.yaml", "compute: {__default__: {env: {MODE: '${CHOSEN}'}}}")
    for mode in ("fast", "slow", "fast"):
        report = project.run(env={"CHOSEN": mode})
        assert report["result"] == [mode, mode]
    assert set(report.statuses.values()) == {"reused"}
    assert project.executions() == {"at_import": 3, "inside": 3}


@pytest.mark.slow
def test_gpus_and_threads_are_handed_out_and_are_no_reads(project):
    project.write("stepwell.yaml", "compute: {gpu: {gpus: 1, cpus: 0.5, memory: 64Mi}}")
    project.pipeline("""
        import numpy

        @sw.step(tags=["gpu"])
        def train(number):
            from threadpoolctl import threadpool_info
            executed("+"), time.sleep(0.3), executed("-")
            threads = {pool["num_threads"] for pool in threadpool_info()}
            return os.environ["CUDA_VISIBLE_DEVICES"], [*threads], dict(sw.context().resources)

        @sw.pipeline
        def main():
            return train.map(range(4))
    """)
    results = project.run("-j", "4", env={"CUDA_VISIBLE_DEVICES": "3,5"})["result"]
    assert {gpu for gpu, _, _ in results} == {"3", "5"}
    assert results[0][1:] == [[1], {"cpus": 0.5, "memory": 64 << 20, "gpus": 1}]
    assert project.most_at_once() == 2
    assert project.run(env={"CUDA_VISIBLE_DEVICES": "9"}).statuses == {"train": "reused"}


@pytest.mark.parametrize("target", [{"max_parallel": 1}, {"cpus": usable_cores()}])
def test_a_targets_limits_hold(project, target):
    project.write("stepwell.yaml", json.dumps({"compute": {"gpu": target}}))
    project.pipeline(
        TAGGED.replace('executed("train")', 'executed("+"), time.sleep(0.2), executed("-")')
    )
    project.run("-j", "4")
    assert project.most_at_once() == 1


def test_a_worker_of_another_version_is_a_clear_error(project):
    python = project.write(
        "other-python", f'#!/bin/sh\nshift 4\nexec "{sys.executable}" -m stepwell.job 0.0.1 "$@"\n'
    )
    python.chmod(0o755)
    project.write("stepwell.yaml", "compute: {gpu: {python: ./other-python}}")
    project.pipeline(TAGGED)
    report = project.run(code=1)
    assert "the driver has Stepwell 0.0.1" in report.step("train")["error"]["message"]
    targets = project.json("doctor", code=1)["targets"]
    assert {each["target"]: each["ok"] for each in targets} == {"gpu": False, "__default__": True}
    assert project.json("show", "latest")["id"] == report["id"]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ('os.environ["QUOTED_TOKEN"]', "holds the value of a secret variable"),
        ('"x" * 99999 + os.environ["API_TOKEN"]', "holds the value of a secret variable"),
        ('"postgres://me:unnamed@db/sales"', "holds a URL with a password"),
    ],
)
def test_a_secret_argument_never_reaches_a_jobs_spec(project, argument, words):
    project.write("stepwell.yaml", "compute: {gpu: {env: {A: b}}}")
    project.pipeline(TAGGED.replace("[1, 2]", f"[{argument}]"))
    report = project.run(code=1, env={"API_TOKEN": "hunter2", "QUOTED_TOKEN": 'say "hello"'})
    assert words in report.step("train")["error"]["message"]
    kept = (path for path in project.root.glob(".stepwell/**/*") if path.is_file())
    assert not any(b"hunter2" in path.read_bytes() for path in kept)


@pytest.mark.slow
def test_a_scripts_steps_run_as_jobs_and_are_reused(project):
    project.write("stepwell.yaml", "compute: {gpu: {env: {A: b}}}")
    project.pipeline("""
        from dataclasses import dataclass

        @dataclass
        class Model:
            weight: int

        @sw.step(tags=["gpu"])
        def train(start: Model):
            executed("train")
            return Model(start.weight + BONUS)

        @sw.pipeline
        def main():
            return train(Model(1))

        BONUS = int(sys.argv[1])
        assert sw.run(main).result == Model(1 + BONUS)
    """)
    for bonus in (1, 2, 1):
        project.call(sys.executable, "pipeline.py", bonus)
    assert project.executions() == {"train": 2}


@pytest.mark.slow
def test_a_detached_run_goes_on_and_can_be_cancelled_and_resumed(project):
    project.pipeline(WAITING)
    assert (
        "no parameter 'not'"
        in project.cli("run", "pipeline.py", "--detach", "-p", "not=1", code=2).stderr
    )
    run_id = project.cli("run", "pipeline.py", "--detach", "-p", "note=kept").stdout.strip()
    pid = step_process(project)
    assert "still has its driver" in project.cli("resume", run_id, code=2).stderr
    assert project.json("cancel", run_id) == {"id": run_id, "status": "cancelled", "survivors": []}
    assert not is_running(pid)

    project.write("go", "")
    report = project.json("resume", run_id[:6])
    assert (report["id"], report["status"], report["result"]) == (run_id, "succeeded", "kept")
    assert project.executions() == {"first": 1, "waits False": 1, "waits True": 1}
    assert len(project.json("runs")) == 1


def test_ctrl_c_before_a_detached_run_has_begun_ends_its_driver(project):
    project.pipeline('Path("pid").write_text(str(os.getpid())), time.sleep(100)')
    with project.start("run", "pipeline.py", "--detach") as command:
        pid = step_process(project)
        command.send_signal(signal.SIGINT)
        command.communicate()
    assert command.returncode == 130 and not is_running(pid)


def test_a_killed_driver_takes_its_steps_along_and_secrets_are_asked_for_again(project):
    project.pipeline(WAITING.replace("return note", "return len(note)"))
    project.env["DB_PASSWORD"] = "hunter2"
    project.write("stepwell.yaml", "profiles: {team: {store: elsewhere}}")
    given = "-p", "note=hunter2", "--label", "by=hunter2"
    place = "--profile", "team", "--store", ".stepwell"
    with project.start("run", "pipeline.py", *given, *place) as driver:
        pid = step_process(project)
        driver.kill()
    wait_until(lambda: not is_running(pid))
    assert project.json("show", "latest")["status"] == "interrupted"
    assert "-p note=..." in project.cli("resume", code=2).stderr
    project.write("go", "")
    assert "--label by=..." in project.cli("resume", *given[:2], code=2).stderr
    assert project.json("resume", *given)["result"] == 7
    assert not (project.root / "elsewhere").exists()


@pytest.mark.slow
def test_doctor_gives_up_on_a_target_that_never_answers(project):
    project.write("stuck", "#!/bin/sh\nexec sleep 600\n").chmod(0o755)
    project.write("stepwell.yaml", f"compute: {{slow: {{python: '{project.root}/stuck'}}}}")
    targets = project.json("doctor", "--timeout", "1s", code=1)["targets"]
    slow = next(each for each in targets if each["target"] == "slow")
    assert (slow["ok"], slow["message"][:16]) == (False, "no answer within")
