"""Output that has no room, or whose reader is slow, and errors of any length."""

import os
import subprocess

import pytest
from support.projects import STEPWELL

PIPELINE = """
    @sw.step
    def long(size):
        return "x" * size

    @sw.step
    def fails():
        raise ValueError("start" + "x" * 10**7 + "end")

    @sw.step
    def skips():
        raise sw.Skip("x" * 10**7)

    @sw.pipeline
    def main(size: int = 1):
        return long(size)

    @sw.pipeline
    def wordy():
        return fails(), skips()
"""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is full")
def test_a_full_output_is_reported_and_the_run_is_kept(project):
    project.pipeline(PIPELINE)
    for words in ("run pipeline.py", "get latest long"):
        errors = project.call("sh", "-c", f'"$0" {words} >/dev/full', *STEPWELL, code=1).stderr
        assert "can't write the output: No space" in errors and "Traceback" not in errors
    done = project.call("sh", "-c", '"$0" run pipeline.py 2>/dev/full', *STEPWELL)
    assert done.stdout == "x\n"


def test_a_pipe_that_does_not_block_gets_everything(project):
    project.pipeline(PIPELINE)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    command = [*STEPWELL, "run", "pipeline.py", "-p", "size=3000000"]
    with subprocess.Popen(command, cwd=project.root, env=project.env, stdout=writer) as process:
        os.close(writer)
        with open(reader, "rb") as output:
            assert len(output.read()) == 3_000_001
    assert process.returncode == 0


def test_errors_and_skip_reasons_are_bounded(project):
    project.pipeline(PIPELINE)
    report = project.run(target="pipeline.py:wordy", code=1)
    message = report.step("fails")["error"]["message"]
    assert message.startswith("ValueError: start") and message.endswith("end")
    stored = sum(path.stat().st_size for path in (project.root / ".stepwell").rglob("*"))
    assert len(report.stderr) < 100_000 and stored < 1_000_000
