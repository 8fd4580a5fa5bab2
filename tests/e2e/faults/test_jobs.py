"""Faults around jobs, on a backend that needs no engine."""

import json
import signal

import pytest
from faulty import stored
from projects import wait_until

# Local processes that get a copy of the project and few variables, like the jobs of an engine.
BACKEND = """
    import os
    from stepwell.backends.local.process import ProcessBackend

    class Away(ProcessBackend):
        in_place = False
        inherits_env = False

        def submit(self, request):
            unset = {name: "" for name in os.environ if name.endswith("_TOKEN")}
            return super().submit(request._replace(env=unset | request.env))

        def cancel(self, handles):
            (self.place.root.parent / "cancelled").touch()
            super().cancel(handles)
"""


def on_target(project, **target):
    project.write("../plugin/away.py", BACKEND)
    project.write("../plugin/away-1.dist-info/METADATA", "Name: away\nVersion: 1")
    project.write(
        "../plugin/away-1.dist-info/entry_points.txt", "[stepwell.backends]\naway = away:Away"
    )
    project.env["PYTHONPATH"] = str(project.root.parent / "plugin")
    project.write("stepwell.yaml", json.dumps({"compute": {"__default__": target}}))
    return project.root.parent


@pytest.mark.parametrize("backend", ["local", pytest.param("away", marks=pytest.mark.slow)])
def test_files_of_a_result_that_a_job_reuses_are_put_back(project, backend):
    on_target(project, backend=backend, env={"MODE": "a"})
    project.write(".gitignore", "model.txt")
    project.pipeline("""
        MODE = os.environ.get("MODE")

        @sw.step
        def train():
            Path("model.txt").write_text(MODE)

        @sw.pipeline
        def main():
            train()
    """)
    project.run()
    model = project.root / "model.txt"
    model.unlink() if backend == "local" else model.write_text("tampered")
    assert project.run().statuses == {"train": "reused"}
    assert model.read_text() == "a"


def test_the_end_of_every_cancelled_job_is_confirmed(project):
    on_target(project, env={"A": "b"})
    project.pipeline("""
        @sw.step
        def wait(number):
            Path(f"began-{number}").touch()
            time.sleep(600)

        @sw.pipeline
        def main():
            wait.map([0, 1])
    """)
    with project.start("run", "pipeline.py", "-j", "2") as driver:
        wait_until(lambda: len([*project.root.glob("began-*")]) == 2)
        driver.terminate()
        errors = driver.communicate()[1]
    assert driver.returncode == 130 and "may still be running" not in errors
    assert not any((project.root / ".stepwell/_store/jobs").iterdir())


def test_resume_checks_the_reads_of_what_a_job_finished_unheard(project):
    outside = on_target(project, backend="away")
    project.write("data.txt", "old")
    project.pipeline(f"""
        @sw.step
        def read():
            os.mkdir("{outside}/began") if not os.path.exists("{outside}/go") else None
            while not os.listdir("{outside}/began"):
                time.sleep(0.02)
            os.rename("{outside}/began", "{outside}/go")
            return Path("data.txt").read_text()

        @sw.pipeline
        def main():
            return read()
    """)
    with project.start("run", "pipeline.py") as driver:
        wait_until((outside / "began").exists)
        driver.send_signal(signal.SIGSTOP)
        project.write("../began/now", "")
        news = project.root / ".stepwell/_store/jobs"
        wait_until(lambda: any(b'"done"' in each.read_bytes() for each in news.glob("*/*/news-*")))
        driver.kill()
    (outside / "go").rename(outside / "began")
    (outside / "go").mkdir()
    project.write("data.txt", "new")
    assert project.json("resume")["result"] == "new"


def test_secrets_reach_a_job_whole_and_the_store_not_at_all(project):
    on_target(project, backend="away", env={"AUTH": "Bearer ${API_TOKEN}"})
    project.env |= {"API_TOKEN": "hunter2-one", "CI_TOKEN": "hunter2-two"}
    project.pipeline("""
        @sw.step
        def call():
            label = sw.context().labels["by"]
            print(os.environ["AUTH"], label)
            return len(label)

        @sw.pipeline
        def main():
            return call()
    """)
    assert project.run("--label", "by=hunter2-two")["result"] == 11
    assert project.run("--label", "by=hunter2-two").statuses == {"call": "reused"}
    assert not [path for path in stored(project, "..") if b"hunter2" in path.read_bytes()]


@pytest.mark.slow
def test_a_job_that_dies_is_blamed_on_the_item_that_it_ran(project):
    on_target(project, env={"A": "b"})
    project.pipeline("""
        JOB = os.getpid()

        @sw.step(cache=False)
        def item(number):
            if number == 20:
                os.kill(JOB, 9)
                time.sleep(600)
            return number

        @sw.pipeline
        def main():
            return item.options(allow_failures=True).map(range(30)).failed
    """)
    assert project.run()["result"] == [20]


@pytest.mark.slow
def test_a_damaged_file_of_the_shipped_project_is_sent_again(project):
    on_target(project, backend="away")
    project.write("table.bin", b"x" * (2 << 20))
    project.pipeline("""
        @sw.step(cache=False)
        def count():
            return Path("table.bin").read_bytes().count(b"x")

        @sw.pipeline
        def main():
            return count()
    """)
    project.run()
    largest = max(stored(project, "objects"), key=lambda path: path.stat().st_size)
    largest.write_bytes(b"y" * (2 << 20))
    assert project.run()["result"] == 2 << 20


@pytest.mark.slow
def test_resume_ends_a_job_that_it_has_no_use_for_before_it_waits_for_its_own(project):
    outside = on_target(project, backend="away")
    project.pipeline(f"""
        @sw.step(timeout="30s")
        def train():
            Path("{outside}/began").touch()
            while not os.path.exists("{outside}/cancelled"):
                time.sleep(0.02)
            return "first"

        @sw.pipeline
        def main():
            return train()
    """)
    with project.start("run", "pipeline.py") as driver:
        wait_until((outside / "began").exists)
        driver.kill()
    project.edit("pipeline.py", "first", "second")
    assert project.json("resume")["result"] == "second"


@pytest.mark.slow
def test_the_threads_that_a_job_is_given_are_no_read(project):
    on_target(project, env={"A": "b"})
    project.env.pop("OMP_NUM_THREADS", None)
    project.pipeline("""
        @sw.step
        def fit(number):
            return os.environ["OMP_NUM_THREADS"].isdigit()

        @sw.pipeline
        def main():
            return fit.map([1, 2])
    """)
    assert project.run("-j", "2")["result"] == [True, True]
    assert project.run("-j", "1").statuses == {"fit": "reused"}


@pytest.mark.slow
def test_local_jobs_of_a_killed_driver_do_not_hold_gc_up(project):
    on_target(project, env={"A": "b"})
    project.pipeline("""
        @sw.step
        def wait():
            Path("began").touch()
            time.sleep(600)

        @sw.pipeline
        def main():
            wait()
    """)
    with project.start("run", "pipeline.py") as driver:
        wait_until((project.root / "began").exists)
        driver.kill()
    report = project.json("gc", "--older-than", "0s")
    assert (len(report["runs"]), report["waits_for"]) == (1, [])
