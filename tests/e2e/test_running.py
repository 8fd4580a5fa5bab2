"""Parallelism, retries, timeouts, failures, output and interruptions."""

import json
import os
import signal
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from support.projects import is_running, wait_until

import stepwell

OUR_SOURCE = os.path.dirname(stepwell.__file__)


def test_steps_run_at_once_up_to_the_limit(project):
    project.pipeline("""
        @sw.step(cache=False, timeout="60s")
        def meet(number, company):
            executed("+")
            while open("executions.log").read().count("+") < company:
                time.sleep(0.01)
            time.sleep(0.05)
            executed("-")

        @sw.pipeline
        def main(company: int):
            for number in range(4):
                meet(number, company)
    """)
    project.run("-j", "3", "-p", "company=3")
    assert project.most_at_once() == 3
    if hasattr(os, "sched_getaffinity"):
        one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
        project.call(
            *one_core, sys.executable, "-m", "stepwell", "run", "pipeline.py", "-pcompany=1"
        )
        assert project.most_at_once() == 1


def test_retries_back_off_and_keep_the_checkpoint(project):
    project.pipeline("""
        @sw.step(retries=3)
        def flaky():
            context = sw.context()
            with open(context.checkpoint_dir / "times", "a") as times:
                print(time.monotonic(), file=times)
            (context.output_dir / f"attempt-{context.attempt}").touch()
            sw.log_metric(f"attempt-{context.attempt}", 1)
            if context.attempt == 1:
                raise OSError("passing fault")
            if context.attempt == 2:
                os._exit(3)
            return list(map(float, (context.checkpoint_dir / "times").read_text().split()))

        @sw.step(retries=1)
        def hopeless():
            executed("hopeless")
            raise ValueError("still wrong")

        @sw.pipeline
        def main():
            flaky()
            hopeless()
    """)
    run = project.run(code=1)
    assert run.statuses == {"flaky": "ran", "hopeless": "failed"}
    assert project.executions() == {"hopeless": 2}
    assert run.step("flaky")["attempts"] == 3
    assert run.step("flaky")["metrics"] == {"attempt-1": 1, "attempt-2": 1, "attempt-3": 1}
    assert len(list(run.folder("flaky").glob("attempt-*"))) == 3
    assert "passing fault" in (run.folder("flaky") / "log.txt").read_text()
    first, second = (b - a for a, b in pairwise(project.json("get", "flaky")["result"]))
    assert first >= 0.2
    assert second >= 0.4


def test_a_timeout_ends_the_whole_process_tree(project):
    project.pipeline("""
        import signal, subprocess

        @sw.step(timeout="1s")
        def hang():
            script = "trap '' TERM; echo $$ >> executions.log; exec sleep 300"
            subprocess.Popen(["sh", "-c", script])
            orphan = ["sh", "-c", '"$@" &', "-", "sh", "-c", script]
            subprocess.Popen(orphan, start_new_session=True)
            executed(os.getpid())
            time.sleep(300)

        @sw.pipeline
        def main(): hang()
    """)
    run = project.run(code=1)
    assert run.step("hang")["error"]["kind"] == "timeout"
    assert "timed out after 1s" in run.stderr
    processes = project.executions()
    assert len(processes) == 3
    assert not any(map(is_running, processes))


def test_a_failure_blocks_only_its_dependants_and_shows_the_users_traceback(project):
    project.pipeline("""
        def helper(): return 1 / 0

        @sw.step
        def broken(): return helper()
        @sw.step
        def work(*inputs): executed("work")

        @sw.pipeline
        def main():
            work.options(name="last")(work.options(name="next")(broken(), work()))
            work.options(name="other")(work(1))
    """)
    run = project.run("-j", "1", code=1)
    assert run["status"] == "failed"
    assert run.statuses == {
        "broken": "failed",
        **dict.fromkeys(["next", "last"], "blocked"),
        **dict.fromkeys(["work", "work-2", "other"], "ran"),
    }
    frames = [line.split()[-1] for line in run.stderr.splitlines() if line.startswith("  File ")]
    assert frames == ["broken", "helper"]
    assert "run the same command again" in run.stderr
    assert "ZeroDivisionError" in project.cli("logs", run["id"], "broken").stdout
    project.edit("pipeline.py", "1 / 0", "1")
    assert project.run().statuses["other"] == "reused"


def test_each_way_to_end_is_reported_as_what_it_is(project):
    project.pipeline("""
        import ctypes, signal

        def segfault(): ctypes.string_at(0)
        def abort(): os.abort()
        def killed(): os.kill(os.getpid(), signal.SIGKILL)
        def vanish(): os._exit(0)
        def exit(): sys.exit(0)
        def memory(): bytearray(10**15)
        def syntax(): compile("a b", "text", "exec")
        def wordless(): raise sw.StepwellError("")
        def unstorable(): return (n for n in range(3))
        def returned(): return sw.Skip("no data")
        def metric(): sw.context().metrics["train"]

        @sw.pipeline
        def main():
            for end in (segfault, abort, killed, vanish, exit, memory, syntax, wordless,
                        unstorable, returned, metric):
                sw.step(end)()
    """)
    run = project.run(code=1)
    expected = {
        "segfault": ("crash", "SIGSEGV"),
        "abort": ("crash", "SIGABRT"),
        "killed": (None, "SIGKILL"),  # taken for memory if the kernel killed anything meanwhile
        "vanish": ("crash", "exited with status 0"),
        "exit": ("error", "sys.exit(0)"),
        "memory": ("memory", "MemoryError"),
        "syntax": ("error", "SyntaxError: invalid syntax"),
        "wordless": ("error", "StepwellError"),
        "unstorable": ("error", "can't be stored"),
        "returned": ("error", "returned sw.Skip"),
        "metric": ("error", "KeyError: 'train'"),
    }
    for step, (kind, words) in expected.items():
        error = run.step(step)["error"]
        assert kind in (None, error["kind"])
        assert words in error["message"]
    assert "in segfault" in run.step("segfault")["error"]["log_tail"]
    assert "There are no upstream steps" in run.stderr
    assert OUR_SOURCE not in run.stderr
    assert "click" not in run.stderr


def test_a_memory_kill_is_reported_as_one(project):
    """The kernel's own killer, within a small control group that the test makes."""
    own = Path("/proc/self/cgroup")
    lines = own.read_text().splitlines() if own.exists() else []
    parents = [line.split(":", 2)[2] for line in lines if ":memory:" in line]
    group = Path(f"/sys/fs/cgroup/memory{''.join(parents)}/stepwell-test-{os.getpid()}")
    if not parents or not os.access(group.parent, os.W_OK):
        pytest.skip("needs a version 1 memory control group that it may write to")
    project.pipeline(f"""
        @sw.step
        def greedy():
            Path("{group}/cgroup.procs").write_text(str(os.getpid()))
            return len([b"x" * (1 << 20) + bytes([n]) for n in range(256)])

        @sw.pipeline
        def main(): greedy()
    """)
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text("32M")
        (group / "memory.swappiness").write_text("0")
        run = project.run(code=1)
    finally:
        group.rmdir()
    assert run.step("greedy")["error"]["kind"] == "memory"
    assert "ran out of memory" in run.stderr


def test_all_output_is_streamed_live_and_kept_by_step(project):
    project.pipeline("""
        import ctypes, logging, subprocess
        print("imported")
        logging.basicConfig(level="INFO", format="%(message)s")

        @sw.step(timeout="60s")
        def loud():
            print("python")
            print("errors", file=sys.stderr)
            logging.info("logging")
            ctypes.CDLL(None).puts(b"native")
            subprocess.run(["echo", "child"])
            while not os.path.exists("seen"):
                time.sleep(0.01)
            os.write(1, b"\\xff unfinished")

        @sw.step
        def other(): print("other")

        @sw.pipeline
        def main(): return [loud(), other()]
    """)
    with project.start("run", "pipeline.py", "--json") as process:
        early = list(iter(process.stderr.readline, "loud | child\n"))
        (project.root / "seen").touch()
        output, late = process.communicate()
    said = [line.split()[-1] for line in early if line.startswith("loud | ")]
    assert said == ["python", "errors", "logging", "native"]
    assert "imported\n" in early
    assert "\x1b" not in "".join(early) + late
    logs = [
        Path(step["output_url"], "log.txt").read_bytes() for step in json.loads(output)["steps"]
    ]
    assert logs == [b"python\nerrors\nlogging\nnative\nchild\n\xff unfinished", b"other\n"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_cancels_the_run_and_ends_its_processes(project, number):
    project.pipeline("""
        import subprocess

        @sw.step
        def quick(): return 1
        @sw.step
        def slow(_):
            executed(subprocess.Popen(["sleep", "300"]).pid)
            time.sleep(300)
        @sw.step
        def notify(): print("the run was", sw.context().status)

        @sw.pipeline
        def main():
            sw.on_exit(notify)
            slow(slow(quick()))
    """)
    with project.start("run", "pipeline.py", "--json") as process:
        (child,) = wait_until(project.executions)
        os.killpg(process.pid, number)
        output, said = process.communicate()
    assert process.returncode == 130
    assert not is_running(child)
    run = json.loads(output)
    assert run["status"] == "cancelled"
    assert [step["status"] for step in run["steps"]] == ["ran", "ran", "cancelled", "cancelled"]
    assert "the run was cancelled" in said
    assert "Traceback" not in said


def test_the_time_of_a_run_includes_loading_its_file(project):
    project.pipeline(
        "time.sleep(0.5)\n@sw.step\ndef one(): return 1\n@sw.pipeline\ndef main(): one()"
    )
    assert project.run()["seconds"] >= 0.5
