import pytest

from stepwell.model.records import DriverIdentity, RunRecord, StepRecord
from stepwell.reports.text import closing_report


@pytest.mark.parametrize(("seconds", "watched", "told"), [(10, 2.5, 1), (10, 1, 0), (0.1, 0.05, 0)])
def test_a_run_says_when_watching_took_over_a_tenth_of_a_step(seconds, watched, told):
    run = RunRecord("id", "succeeded", "main", "main", 0, 0, DriverIdentity("", 0, ""))
    step = StepRecord("decode", "decode", "ran", "", task_seconds=seconds, watched_seconds=watched)
    report = "".join(closing_report(run, [step]))
    assert report.count("decode: watching its reads took about 25%") == bool(report) == told
