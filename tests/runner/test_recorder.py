import json

import stepwell as sw
from stepwell.execute.executor import TaskStopped
from stepwell.model.records import Failure, StoredFile
from stepwell.model.tasks import TaskOutcome
from stepwell.scheduler import scheduler


@sw.step
def train(rate):
    if rate < 0:
        raise ValueError("diverged")
    return rate * 2


@sw.pipeline
def one(retries: int = 0):
    return train.options(retries=retries)(1)


@sw.pipeline
def sweep(rates: list[int], allowed: int = 0):
    return train.options(allow_failures=allowed).map(rates)


def stored(executor, name, data):
    return StoredFile(name, executor.walk.setup.store.objects.put(data), len(data))


def described(folder):
    return json.loads((folder / "step.json").read_text())


def test_a_reused_step_gets_the_log_files_and_metrics_of_the_one_that_ran(inline):
    def productive(executor, batch):
        files, metrics = [stored(executor, "model.txt", b"weights")], [("loss", 0.5, None)]
        executor.end(
            batch, executor.outcome(batch.tasks[0], b"epoch 1\n", outputs=files, metrics=metrics)
        )

    first, again = inline.run(one, {"train": productive}), inline.run(one)
    for done, status in ((first, "ran"), (again, "reused")):
        folder = done.folder("train")
        assert (folder / "log.txt").read_text() == "epoch 1\n"
        assert (folder / "model.txt").read_text() == "weights"
        step = described(folder)
        assert (step["status"], step["metrics"], step["result"]["value"]) == (
            status,
            {"loss": 0.5},
            2,
        )
        assert (step["run_id"], step["origin"]["run_id"]) == (done.record.id, first.record.id)
    ran, reused = first.steps["train"], again.steps["train"]
    assert (ran.attempts, ran.task_seconds, ran.saved_seconds, ran.origin) == (1, 1, 0, "")
    assert (reused.attempts, reused.saved_seconds, reused.origin) == (0, 1, first.record.id)


def test_a_map_marks_its_lines_and_gives_a_folder_only_to_items_that_left_something(inline):
    def second_prints(executor, batch):
        logs = {1: b"a\nb\n"}
        executor.end(batch, *(executor.outcome(t, logs.get(t.index, b"")) for t in batch.tasks))

    for status in ("ran", "reused"):
        done = inline.run(sweep, {"train": second_prints}, rates=[1, 2, 3])
        folder = done.folder("train")
        assert (folder / "log.txt").read_text() == "[1] a\n[1] b\n"
        [item] = (folder / "items").iterdir()
        assert (described(item)["index"], described(item)["status"]) == (1, status)
        assert (item / "log.txt").read_text() == "a\nb\n"
        assert done.steps["train"].items == {"ran": 0, "reused": 0, "failed": 0, status: 3}


def test_a_map_names_its_failed_items_whether_or_not_they_are_allowed(inline):
    strict = inline.run(sweep, rates=[1, -1, -2]).steps["train"]
    assert strict.failure.message == "2 of 3 items failed; the first, -1: ValueError: diverged"
    assert "allow_failures" in strict.failure.hint
    done = inline.run(sweep, rates=[1, -1, -2], allowed=2)
    step = done.steps["train"]
    assert (step.status, step.failure, done.result) == ("ran", None, [2])
    assert [(each.index, each.item) for each in step.failed_items] == [(1, "-1"), (2, "-2")]
    assert step.items == {"ran": 0, "reused": 1, "failed": 2}


def test_an_empty_map_says_why_nothing_ran(inline):
    step = inline.run(sweep, rates=[]).steps["train"]
    assert (step.status, step.total, [reason.kind for reason in step.reasons]) == (
        "ran",
        0,
        ["empty"],
    )


def test_an_attempt_that_got_less_far_takes_nothing_away(inline, monkeypatch):
    def fail(executor, batch):
        attempt = batch.tasks[0].attempt
        outcome = TaskOutcome(0, "failed", attempt, failure=Failure("error", f"try {attempt}"))
        outcome.outputs = [stored(executor, f"{attempt}.txt", b"part")]
        outcome.metrics = [("loss", 0.5, None)] if attempt == 1 else []
        executor.end(batch, outcome)

    monkeypatch.setattr(scheduler, "retry_delay", lambda failures: 0)
    done = inline.run(one, {"train": fail}, retries=1)
    step = described(done.folder("train"))
    assert (step["error"]["message"], step["metrics"]) == ("try 2", {"loss": 0.5})
    assert [file.path for file in done.steps["train"].files] == ["1.txt", "2.txt"]


def test_what_a_cancelled_task_leaves_is_kept_though_its_step_has_ended(inline):
    def stop(executor, batch):
        left = TaskOutcome(0, "stopped", metrics=[("loss", 0.9, None)])
        left.outputs = [stored(executor, "half.txt", b"half")]
        executor.post(TaskStopped(batch.tasks[0], left))
        executor.end(batch)

    done = inline.run(one, {"train": lambda executor, _: executor.driver.cancel(), "abort": stop})
    assert done.statuses == {"train": "cancelled"}
    assert done.steps["train"].metrics == {"": [("loss", 0.9, None)]}
    assert (done.folder("train") / "half.txt").read_text() == "half"


def test_a_listing_is_recorded_only_if_it_fails(inline):
    @sw.pipeline
    def listed():
        return train.map(sw.files(train(1)))

    done = inline.run(listed)
    failing = [step for step in done.steps.values() if step.status == "failed"]
    assert [step.failure.kind for step in failing] == ["input"]
    assert list(done.statuses.values()) == ["ran", "blocked", "failed"]
    assert not done.folder(failing[0].id).exists()
