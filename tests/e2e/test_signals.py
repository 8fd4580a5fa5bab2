"""Ctrl-C, Ctrl-Z and other signals reach a step as they reach a script."""

import os
import signal
import subprocess
import time

import pytest
from support.projects import wait_until

TARGETS = {"fork": "{backend: local, grace: %s}", "job": "{env: {WHERE: job}, grace: %s}"}


def started(project, way="fork", grace="20s"):
    project.write("stepwell.yaml", f"compute: {{__default__: {TARGETS[way] % grace}}}")
    driver = project.start("run", "pipeline.py")
    wait_until((project.root / "started").exists)
    return driver


def state_of(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1].upper()


@pytest.mark.parametrize("way", TARGETS)
def test_ctrl_c_runs_except_and_finally_and_gives_no_result(project, way):
    project.pipeline("""
        @sw.step
        def train():
            if os.path.exists("started"):
                return "trained"
            try:
                Path("started").touch()
                time.sleep(100)
            except KeyboardInterrupt:
                print("stopped early")
                return "half trained"
            finally:
                executed("finally")

        @sw.pipeline
        def main(): return train()
    """)
    driver = started(project, way)
    os.killpg(driver.pid, signal.SIGINT)
    driver.communicate(timeout=15)
    assert project.executions() == {"finally": 1}
    assert project.json("show")["steps"][0]["status"] == "cancelled"
    assert "stopped early" in project.cli("logs", "latest", "train").stdout
    assert project.run()["result"] == "trained"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("way", TARGETS)
def test_a_handler_from_the_import_gets_the_whole_grace(project, way, number):
    project.pipeline("""
        import signal
        def save(number, _):
            time.sleep(3)
            executed(signal.Signals(number).name)
            sys.exit(1)

        signal.signal(signal.SIGINT, save)
        signal.signal(signal.SIGTERM, save)

        @sw.step
        def train():
            Path("started").touch()
            time.sleep(100)

        @sw.pipeline
        def main(): return train()
    """)
    driver = started(project, way)
    driver.send_signal(number)
    driver.communicate(timeout=15)
    assert project.executions() == {number.name: 1}


@pytest.mark.slow
def test_a_commands_program_has_time_to_save_after_ctrl_c(project):
    project.write(
        "train.py",
        """
        import time
        try:
            open("started", "w").close()
            time.sleep(100)
        except KeyboardInterrupt:
            time.sleep(3)
            open("saved", "w").close()
        """,
    )
    project.pipeline("""
        train = sw.command("sleep 100 & {python} train.py")
        @sw.pipeline
        def main(): return train(sys.executable)
    """)
    driver = started(project, grace="60s")
    driver.send_signal(signal.SIGINT)
    driver.communicate(timeout=30)
    assert (project.root / "saved").exists()


@pytest.mark.slow
def test_a_second_ctrl_c_cuts_the_grace_short(project):
    project.pipeline("""
        import signal
        @sw.step
        def stubborn():
            signal.signal(signal.SIGINT, lambda *_: executed("asked"))
            Path("started").touch()
            time.sleep(100)

        @sw.pipeline
        def main(): return stubborn()
    """)
    driver = started(project, grace="90s")
    driver.send_signal(signal.SIGINT)
    wait_until(project.executions)
    driver.send_signal(signal.SIGINT)
    driver.communicate(timeout=30)
    assert project.executions() == {"asked": 1}


@pytest.mark.slow
@pytest.mark.parametrize("way", TARGETS)
def test_ctrl_z_stops_the_step_and_its_timeout(project, way):
    project.pipeline("""
        @sw.step(timeout="4s")
        def train():
            Path("pid").write_text(str(os.getpid()))
            Path("started").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)
            return "trained"

        @sw.pipeline
        def main(): return train()
    """)
    driver = started(project, way)
    os.killpg(driver.pid, signal.SIGTSTP)
    step = int((project.root / "pid").read_text())
    wait_until(lambda: state_of(driver.pid) == "T")
    (project.root / "go").touch()
    time.sleep(4.5)
    assert state_of(step) == "T"
    os.killpg(driver.pid, signal.SIGCONT)
    assert driver.communicate(timeout=30)[0] == "trained\n"


def test_threads_that_a_debugger_starts_in_each_fork_hang_nothing(project):
    project.pipeline("""
        import threading
        def connect():
            time.sleep(0.05)
            threading.Thread(target=time.sleep, args=[100], daemon=True).start()
        os.register_at_fork(after_in_child=connect)

        @sw.step
        def read(): return Path("data").read_text()

        @sw.pipeline
        def main(): return read()
    """)
    for content in ("old", "new"):
        project.write("data", content)
        assert project.run()["result"] == content
