"""`stepwell exec` gives what the command gives, and skips it while nothing it read has changed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.projects import AWKWARD_NAMES, STEPWELL, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can watch a program")
slow = pytest.mark.slow

TRAIN = """
import sys
import stepwell as sw
from pathlib import Path

rate = float(sys.argv[2]) * int(Path("data.txt").read_text())
Path("model.txt").write_text(str(rate))
sw.log_metric("loss", rate)
print("result", rate)
print("progress", file=sys.stderr)
"""


@pytest.fixture
def project(project):
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    project.env.pop("MAKELEVEL", None)
    (project.root / "pyproject.toml").unlink()
    return project


def run(project, *words, flags=(), **options):
    done = project.cli("exec", *flags, "--", *words, **options)
    done.is_reused = "is reused" in done.stderr
    return done


def shell(project, script, **options):
    return project.call("bash", "-c", script, **options)


def test_a_script_is_skipped_with_its_files_output_and_metrics_until_its_data_changes(project):
    project.write("train.py", TRAIN), project.write("data.txt", "2")
    first = run(project, "python", "train.py", "--lr", "0.5")
    (project.root / "model.txt").unlink()
    second = run(project, "python", "train.py", "--lr", "0.5")
    assert (first.is_reused, second.is_reused) == (False, True)
    assert first.stdout == second.stdout == "result 1.0\n"
    assert "progress\n" in second.stderr
    assert (project.root / "model.txt").read_text() == "1.0"
    latest = project.json("runs")[0]
    assert (latest["params"], latest["metrics"]) == ({"lr": 0.5}, {"train": {"loss": 1.0}})
    project.write("data.txt", "4")
    assert run(project, "python", "train.py", "--lr", "0.5").stdout == "result 2.0\n"
    assert "data.txt changed" in project.cli("why").stdout
    assert "data.txt" in project.cli("diff").stdout


@slow
@pytest.mark.parametrize(
    ("words", "status"),
    [(["sh", "-c", "echo a; exit 3"], 3), (["sh", "-c", "kill -9 $$"], 137), (["nope"], 127)],
)
def test_the_exit_status_is_the_commands_and_a_failure_is_never_reused(project, words, status):
    for _ in range(2):
        done = run(project, *words, code=status)
        assert (done.is_reused, done.stdout) == (False, "a\n" * (status == 3))
    assert project.json("show")["status"] == "failed"


@slow
def test_any_bytes_and_any_words_stay_as_they_are(project):
    project.write("data.bin", data := os.urandom(3 << 20) + b"\r\n\0")
    for _ in range(2):
        done = shell(project, "stepwell exec -- cat data.bin > copy.bin")
        assert (project.root / "copy.bin").read_bytes() == data
    assert "is reused" in done.stderr
    words = [*AWKWARD_NAMES, "", "a\nb"]
    assert run(project, "printf", "%s|", *words).stdout == "".join(f"{e}|" for e in words)


@slow
def test_piped_input_counts_by_its_content(project):
    found = [run(project, "sort", input=text) for text in ("b\na\n", "c\n", "b\na\n", "", "c\nd\n")]
    assert [each.stdout for each in found] == ["a\nb\n", "c\n", "a\nb\n", "", "c\nd\n"]
    assert [each.is_reused for each in found] == [False, False, True, False, False]
    assert shell(project, "(sleep 1; echo late) | stepwell exec sort").stdout == "late\n"
    project.write("rows.txt", "b\na\n")
    assert "is reused" in shell(project, "stepwell exec sort < rows.txt").stderr


@slow
def test_input_that_the_command_leaves_alone_is_left_to_the_caller(project):
    loop = "while read -r n; do stepwell exec -- echo $n; done"
    project.write("rows.txt", "1\n2\n3\n")
    for script in (f"cat rows.txt | {loop}", f"{loop} < rows.txt") * 2:
        assert shell(project, script).stdout == "1\n2\n3\n"
    for _ in range(2):
        assert shell(project, "yes | stepwell exec head -n 1").stdout == "y\n"
        waiting = subprocess.Popen(
            [*STEPWELL, "exec", "true"], cwd=project.root, env=project.env, stdin=subprocess.PIPE
        )
        with waiting.stdin:
            assert waiting.wait(60) == 0


@slow
@pytest.mark.parametrize(
    "line",
    [
        "date +%N",
        "sh -c 'echo $(date +%N)'",
        "python -c 'import time; print(time.time())'",
        "cat <(date +%N)",
    ],
)
def test_what_cannot_be_checked_runs_every_time(project, line):
    first, second = (shell(project, f"stepwell exec -- {line}") for _ in range(2))
    assert first.stdout != second.stdout
    assert "--cache" in second.stderr


@slow
def test_the_folder_and_the_variables_that_it_reads_count(project):
    project.write("pyproject.toml", ""), project.write("a/n", "1"), project.write("b/n", "2")
    found = [run(project, "cat", "n", cwd=project.root / name).stdout for name in "aba"]
    assert found == ["1", "2", "1"]
    echoed = [run(project, "sh", "-c", "echo $MODE", env={"MODE": e}).stdout for e in "xy"]
    assert echoed == ["x\n", "y\n"]


@slow
def test_make_finds_a_reused_target_up_to_date(project):
    project.write("Makefile", "out.txt: in.txt\n\tstepwell exec -- cp in.txt out.txt\n")
    project.write("in.txt", "1")
    project.call("make")
    (project.root / "in.txt").touch()
    assert "is reused" in project.call("make").stderr
    project.call("make", "--question")


@slow
def test_a_reader_that_goes_away_ends_the_command_and_leaves_no_half_result(project):
    assert shell(project, "stepwell exec -- seq 2000000 | head -n 1").stdout == "1\n"
    assert run(project, "seq", "2000000").stdout.endswith("\n2000000\n")
    shell(project, "stepwell exec -- echo a > /dev/full", code=1)


@slow
def test_a_secret_reaches_the_caller_and_never_the_store(project):
    secret = "zq81-not-in-the-store"
    script = f"echo $API_TOKEN >&$0; : --password {secret}2"
    for _ in range(2):
        assert (
            run(project, "sh", "-c", script, "1", env={"API_TOKEN": secret}).stdout == f"{secret}\n"
        )
        logged = run(project, "sh", "-c", script, "2", env={"API_TOKEN": secret})
    assert logged.is_reused
    stored = (each for each in (project.root / ".stepwell").rglob("*") if each.is_file())
    assert not [each for each in stored if secret.encode() in each.read_bytes()]


@slow
def test_an_interrupted_command_gets_to_say_its_last_words(project):
    script = "trap 'echo saved; exit 9' INT; touch began; sleep 60 & wait"
    process = project.start("exec", "--", "sh", "-c", script)
    wait_until((project.root / "began").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate(timeout=60)[0], process.returncode) == ("saved\n", 9)
    assert project.json("show")["status"] == "cancelled"


@slow
def test_no_option_replays_a_blank_in_place_of_data(project):
    project.write("in.csv", "1,reset password: please help\n")
    for flags in (), ("--cache",), ("--max-age", "1h"):
        assert (
            run(project, "cat", "in.csv", flags=flags).stdout == "1,reset password: please help\n"
        )


@slow
def test_a_library_of_another_environment_counts_by_its_content(project):
    project.call(sys.executable, "-m", "venv", "--without-pip", "v")
    [site] = project.root.glob("v/lib/*/site-packages")
    for value in ("1", "22"):
        project.write(site / "own.py", f"V = {value}")
        project.write(site / "own-1.dist-info/RECORD", f"own.py,sha256={value},{4 + len(value)}")
        calls = [run(project, "v/bin/python", "-c", "import own; print(own.V)") for _ in range(2)]
        assert [(each.stdout, each.is_reused) for each in calls] == [
            (f"{value}\n", False),
            (f"{value}\n", True),
        ]


@slow
def test_it_counts_whether_the_input_is_idle_or_a_terminal(project):
    project.write("poll.sh", "if read -t 0; then cat; else echo idle; fi")
    script = "stepwell exec -- bash poll.sh < <(sleep 1); stepwell exec -- bash poll.sh <<< data"
    assert shell(project, script).stdout.split() == ["idle", "data"]
    ask = "stepwell exec -q -- sh -c 'test -t 0 && echo terminal || echo pipe; cat'"
    project.write("ask.sh", ask)
    script = "script -qec 'sh ask.sh' /dev/null; sh ask.sh < /dev/null"
    assert shell(project, script).stdout.split() == ["terminal", "pipe"]


@slow
def test_a_script_without_an_interpreter_may_hold_further_calls(project):
    project.write("all", "stepwell exec -- cp a b"), project.write("a", "1")
    (project.root / "all").chmod(0o755)
    assert [run(project, "./all").is_reused for _ in range(2)] == [False, True]
