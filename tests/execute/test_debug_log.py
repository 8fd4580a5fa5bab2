"""The debug log tells of forks and jobs, and changes nothing that is stored."""

import json

import pytest

PIPELINE = """
    import threading
    from stepwell.model.debug import debug

    if {has_thread}:
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

    @sw.step
    def speak():
        debug("from inside the task")
        print("hello")
        return "STEPWELL_LOG" in dict(os.environ)

    @sw.pipeline
    def main():
        return speak()
"""


@pytest.mark.parametrize(
    ("has_thread", "target", "expected"),
    [
        (False, {}, ["task processes are forks", "batch 1 runs in process", "ended as done"]),
        (True, {}, ["task processes are fresh interpreters", "has ended with code 0"]),
        (False, {"env": {"A": "1"}}, ["submitting sw-speak", "phase='ended'", "0 tasks left"]),
    ],
    ids=["fork", "fresh interpreter", "job"],
)
def test_it_stays_out_of_a_steps_log_key_and_result(project, has_thread, target, expected):
    project.pipeline(PIPELINE.format(has_thread=has_thread))
    project.write("stepwell.yaml", json.dumps({"compute": {"__default__": target}}))
    report = project.run(env={"STEPWELL_LOG": "debug"})
    assert [line for line in expected if line not in report.stderr] == []
    assert (report.folder("speak") / "log.txt").read_text() == "hello\n"
    assert report["result"] is False
    assert project.run().statuses == {"speak": "reused"}
