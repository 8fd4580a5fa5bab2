"""The recorder, given reports as a task process would send them."""

from contextlib import closing

import pytest

from stepwell.execute.inputs import InputFetcher
from stepwell.execute.messages import TaskReport
from stepwell.execute.results import ResultRecorder
from stepwell.fingerprint.project import Project
from stepwell.loading.program import Program
from stepwell.model.graph import Node
from stepwell.model.options import Options
from stepwell.model.records import Failure
from stepwell.model.tasks import TaskOutcome
from stepwell.model.values import Value
from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import ReuseDecider
from stepwell.reuse.tasks import Call
from stepwell.store.store import Store


def fit():
    return 1


@pytest.fixture
def record(tmp_path):
    """Record a report, and return its outcome with the result that a later lookup would reuse."""
    with closing(Store(str(tmp_path / "store"), tmp_path, create=True)) as store:
        current = CurrentState.of_loaded(store, Project(tmp_path), {}, {}, Program(tmp_path).states)
        node = Node("fit", "step", Options("fit"), {}, "pipeline.py:1")
        call = Call(node, {}, {"run_id": "run"}, {"team": "a"}, "fit", function=fit, metrics=dict)
        task, folder = current.keys.task(call), store.scratch / "batch"
        folder.mkdir()

        def record(failure=None, **evidence):
            outcome = TaskOutcome(0, "failed" if failure else "done", log=b"hi\n", failure=failure)
            report = TaskReport(outcome, **{"value": store.values.of_bytes(b"model"), **evidence})
            recorder = ResultRecorder(current)
            recorder.claims.begin(folder)
            recorder.record([(task, report)], folder, InputFetcher(current, folder, [task]))
            recorder.claims.end(folder)
            return outcome, ReuseDecider(current).decide([task])[0].result

        yield record


def test_a_result_holds_the_log_metrics_files_and_reads(record, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/plot.txt").write_text("curve")
    metrics, noted = [("loss", 0.5, None)], [("label", "team")]
    outcome, reused = record(metrics=metrics, noted=noted, output_dir=str(tmp_path / "out"))
    assert (outcome.status, outcome.keys, outcome.result) == ("done", [reused.key], reused)
    assert (reused.metrics, [file.path for file in reused.outputs]) == (metrics, ["plot.txt"])
    assert ("label", "team") in [(read.kind, read.subject) for read in reused.reads]
    assert reused.log.embedded == outcome.log


@pytest.mark.parametrize(
    ("doubt", "note"),
    [
        ({"debugged": True}, ""),
        ({"drifted": ["RATE"]}, "RATE was different in its process"),
        ({"sources": {"/gone/helpers.py": "digest"}}, "helpers.py"),
    ],
)
def test_a_doubtful_result_serves_its_own_run_and_no_other(record, doubt, note):
    outcome, reused = record(**doubt)
    assert (outcome.status, outcome.keys, reused) == ("done", [], None)
    assert outcome.result.value
    assert note in "".join(outcome.notes)


def test_a_failed_task_gets_no_result(record):
    outcome, reused = record(Failure("error", "it broke"))
    assert (outcome.result, reused, outcome.failure.message) == (None, None, "it broke")


def test_a_task_whose_files_cannot_be_stored_fails(record, tmp_path):
    outcome, reused = record(value=Value.source(str(tmp_path / "gone.bin"), is_folder=False))
    assert (outcome.status, outcome.result, reused) == ("failed", None, None)
    assert "gone.bin" in outcome.failure.message
