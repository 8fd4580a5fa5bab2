"""This test is for someone with an account. It starts jobs there, which cost money.

AZURE_TEST_CONFIG names a stepwell.yaml with a `store`, and an Azure target as `__default__`.
"""

import os
import signal
import uuid
from pathlib import Path

import pytest

CONFIG = os.environ.get("AZURE_TEST_CONFIG", "")
PATIENCE = 3600  # nodes take minutes to start

pytestmark = [
    pytest.mark.skipif(not CONFIG, reason="AZURE_TEST_CONFIG names no config for an account"),
    pytest.mark.timeout(4 * PATIENCE),
]

SOURCE = """
    @sw.step
    def square(number, salt):
        return number * number

    @sw.step
    def end(how):
        print("began", flush=True)
        time.sleep(3600) if how == "never" else os._exit(7)

    @sw.pipeline
    def main(salt: str):
        return square.map([1, 2, 3], salt=salt)

    @sw.pipeline
    def ends(how: str):
        end(how)
"""


def test_a_run_is_done_reused_failed_and_cancelled(project):
    project.write("stepwell.yaml", Path(CONFIG).read_bytes())
    project.pipeline(SOURCE)

    def report(driver, code):
        errors = driver.communicate(timeout=PATIENCE)[1]
        assert driver.returncode == code, errors
        return project.json("show", "latest")

    call = ["run", "pipeline.py:main", "-p", f"salt={uuid.uuid4().hex}"]
    for ran in 3, 0:
        shown = report(project.start(*call), 0)
        assert (shown["result"], shown["steps"][0]["items"]["ran"]) == ([1, 4, 9], ran)

    failed = report(project.start("run", "pipeline.py:ends", "-p", "how=crash"), 1)
    assert "7" in failed["steps"][0]["error"]["message"]

    driver = project.start("run", "pipeline.py:ends", "-p", "how=never")
    assert any("began" in line for line in driver.stderr)
    driver.send_signal(signal.SIGINT)
    assert report(driver, 130)["status"] == "cancelled"
