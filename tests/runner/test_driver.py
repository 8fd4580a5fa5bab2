import re

import pytest

import stepwell as sw
from stepwell.execute.executor import Crashed, Refused, TasksEnded
from stepwell.integrations.exports.runtime.node import ShareRecorder
from stepwell.model import debug
from stepwell.model.reads import Read
from stepwell.model.records import Failure, Reason
from stepwell.model.tasks import TaskOutcome
from stepwell.runner import driver
from stepwell.scheduler import scheduler


@sw.step
def load(n):
    if n == 0:
        raise sw.Skip("nothing")
    if n < 0:
        raise ValueError("negative")
    return list(range(n))


@sw.step
def square(x):
    return x * x


@sw.step
def total(xs):
    return sum(xs)


@sw.step
def other():
    return "other"


@sw.pipeline
def main(n: int = 3):
    other()
    return total(square.map(load(n)))


@sw.step
def report():
    return None


@sw.pipeline
def with_exit(n: int = 3):
    sw.on_exit(report)
    return main(n)


@sw.pipeline
def retried():
    return load.options(retries=1)(2)


def failed(batch, kind="error"):
    task = batch.tasks[0]
    return TaskOutcome(task.index, "failed", task.attempt, failure=Failure(kind, "it broke"))


def test_only_the_tasks_without_a_result_reach_the_executor(inline):
    first = inline.run(main)
    assert (first.record.status, first.result, len(first.started)) == ("succeeded", 5, 6)
    again = inline.run(main)
    assert (set(again.statuses.values()), again.result, again.started) == ({"reused"}, 5, [])
    more = inline.run(main, n=4)
    assert (more.result, more.started) == (14, [("load", 0, 1), ("square", 3, 1), ("total", 0, 1)])
    assert more.record.counts == {"ran": 3, "reused": 1}


@pytest.mark.parametrize(
    ("n", "own", "behind", "run"),
    [(-1, "failed", "blocked", "failed"), (0, "skipped", "skipped", "succeeded")],
)
def test_a_failure_or_a_skip_reaches_only_what_needs_the_step(inline, n, own, behind, run):
    for other_status in ("ran", "reused"):
        done = inline.run(main, n=n)
        assert done.statuses == {
            "other": other_status,
            "load": own,
            "square": behind,
            "total": behind,
        }
        assert done.record.status == run


def test_a_failed_task_is_tried_again_with_the_next_number(inline, monkeypatch):
    def flaky(executor, batch):
        executor.end(batch, failed(batch)) if batch.tasks[0].attempt == 1 else executor.run(batch)

    monkeypatch.setattr(scheduler, "retry_delay", lambda failures: 0)
    done = inline.run(retried, {"load": flaky})
    assert (done.result, done.started) == ([0, 1], [("load", 0, 1), ("load", 0, 2)])
    assert (done.steps["load"].attempts, done.steps["load"].failure) == (2, None)
    log = (done.folder("load") / "log.txt").read_text()
    assert log.startswith("it broke\nattempt 1 of 2 failed: it broke; trying again in ")


def test_a_batch_that_ends_without_an_outcome_costs_no_attempt(inline):
    def preempted(executor, batch):
        executor.end(batch) if len(executor.started) == 1 else executor.run(batch)

    assert inline.run(retried, {"load": preempted}).started == [("load", 0, 1)] * 2


def test_a_refused_step_is_not_tried_again(inline):
    def refuse(executor, batch):
        executor.post(Refused("load", Failure("image", "no such image")))

    done = inline.run(retried, {"load": refuse})
    assert (done.statuses, len(done.started)) == ({"load": "failed"}, 1)
    assert done.steps["load"].failure.message == "no such image"


def test_a_job_s_failure_loses_the_secrets_that_only_the_driver_knows(inline, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "k9Qx27LmZp04Tt")

    def fail(executor, batch):
        outcome = failed(batch)
        outcome.failure = Failure("error", f"refused {secret}", f"Traceback: {secret}\n")
        executor.end(batch, outcome)

    assert inline.run(retried, {"load": fail}).steps["load"].failure.message == "refused ***"
    files = [file for file in inline.folder.rglob("*") if file.is_file()]
    assert not [file for file in files if secret.encode() in file.read_bytes()]


def test_a_batch_of_an_exported_map_shows_no_secret_and_writes_no_record(
    inline, monkeypatch, capfd
):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "k9Qx27LmZp04Tt")

    def refuse(executor, batch):
        executor.post(Refused("load", Failure("input", f"refused {secret}")))

    done = inline.run(retried, {"load": refuse}, collector=ShareRecorder)
    assert (done.record.status, done.steps) == ("failed", {})
    shown = capfd.readouterr().err
    assert "refused ***" in shown and secret not in shown


def test_cancelling_aborts_what_runs_and_tells_the_exit_step(inline):
    told = []

    def exit_step(executor, batch):
        told.append(batch.call.facts["status"])
        executor.survivors.append("job 7")
        executor.run(batch)

    done = inline.run(with_exit, {"load": lambda e, _: e.driver.cancel(), "report": exit_step})
    assert (done.record.status, done.record.survivors, told) == (
        "cancelled",
        ["job 7"],
        ["cancelled"],
    )
    assert [done.statuses[name] for name in ("load", "total", "report")] == ["cancelled"] * 2 + [
        "ran"
    ]


def test_a_fault_in_the_executor_is_raised_in_the_driver(inline):
    with pytest.raises(ZeroDivisionError):
        inline.run(main, {"load": lambda executor, _: executor.post(Crashed(ZeroDivisionError()))})


def test_a_job_s_decision_replaces_the_driver_s(inline):
    def decide_again(executor, batch):
        outcome = executor.outcome(batch.tasks[0])
        outcome.reasons = [Reason("env", "REGION")]
        executor.end(batch, outcome)

    def reuse(executor, batch):
        executor.end(batch, TaskOutcome.of_reuse(0, executor.outcome(batch.tasks[0]).result))

    done = inline.run(main, {"load": decide_again, "other": reuse})
    assert done.steps["load"].reasons == [Reason("env", "REGION")]
    assert (done.statuses["other"], done.steps["other"].reasons) == ("reused", [])


def test_an_earlier_driver_s_job_counts_only_if_its_reads_still_hold(inline):
    def inherited(executor, batch):
        if len(executor.started) > 1:
            executor.run(batch)
            return
        outcome = executor.outcome(batch.tasks[0], reads=[Read("file", "gone.txt", "0" * 64)])
        executor.post(TasksEnded(batch.id, [(batch.tasks[0], outcome)], inherited=True))
        executor.end(batch)

    assert inline.run(retried, {"load": inherited}).started == [("load", 0, 1)] * 2


@pytest.mark.parametrize(("damaged", "status", "tries"), [(1, "succeeded", 2), (9, "failed", 4)])
def test_a_run_that_meets_damage_starts_over_a_few_times(inline, damaged, status, tries):
    def meet_damage(executor, batch):
        is_damaged = executor.started.count(("total", 0, 1)) <= damaged
        executor.end(batch, failed(batch, "damaged")) if is_damaged else executor.run(batch)

    done = inline.run(main, {"total": meet_damage})
    assert (done.record.status, len(done.started)) == (status, 5 + tries)
    assert done.statuses["load"] == done.statuses["square"] == "ran"


def test_a_driver_may_be_given_only_some_items_of_a_map(inline):
    @sw.pipeline
    def only_a_map():
        return square.map([1, 2, 3, 4])

    assert inline.run(only_a_map, items=[1, 3]).started == [("square", 1, 1), ("square", 3, 1)]


def test_the_debug_log_has_each_event_and_explains_a_hang(inline, monkeypatch, capfd):
    hanging, waits = [], scheduler.Scheduler.waits

    def end_once_explained(self, now):
        lines = list(waits(self, now))
        if hanging and not any("looked up" in line for line in lines):
            executor, batch = hanging.pop()
            executor.run(batch)
        return lines

    monkeypatch.setattr(scheduler.Scheduler, "waits", end_once_explained)
    monkeypatch.setattr(driver, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(debug, "_is_on", True)
    assert inline.run(main, {"other": lambda *both: hanging.append(both)}, slots=1).result == 5
    said = re.findall(r"(?m)^\S+ \[\d+\] runner\.driver: (.*)", capfd.readouterr().err)
    assert [line for line in said if line.startswith(("event", "command"))][:3] == [
        "event Added works=['other', 'load', 'square', 'total']",
        "command Prepare node=other",
        "event Prepared node=other to_run=[0] total=1 skipped=False as_jobs=False under_way=()",
    ]
    start = said.index("load waits with 1 task for a slot of this machine")
    assert said[start - 1].startswith("nothing has happened for")
    assert said[start : start + 4] == [
        "load waits with 1 task for a slot of this machine",
        "square waits for load",
        "total waits for square",
        "other waits for batch 1 on '__default__' to end 1 task, of which 0 is next",
    ]
    assert "command Stop status=succeeded" in said
