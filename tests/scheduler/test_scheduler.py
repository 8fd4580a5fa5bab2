import random
from collections import Counter

import pytest

from stepwell.model.options import Options
from stepwell.scheduler import messages as m
from stepwell.scheduler.dispatch import Capacity
from stepwell.scheduler.messages import Demand
from stepwell.scheduler.nodes import PROBE_SECONDS, BatchSizer
from stepwell.scheduler.scheduler import Scheduler, walk


class Run:
    """Plays the driver by hand, and checks after each event what must always hold."""

    def __init__(self, *works, slots=2, cores=2, limits=None, **machine):
        self.scheduler = Scheduler(Capacity(slots, cores, **machine), limits or {})
        self.slots, self.limits = slots, limits or {}
        self.works, self.batches, self.statuses = {}, {}, {}
        self.preparing, self.log = [], []
        self.status = self.exit_status = None
        self.tell(m.Added(works))

    def tell(self, event):
        self.works.update((work.id, work) for work in getattr(event, "works", ()))
        for command in self.scheduler.handle(event):
            assert self.status is None
            self.log.append(command)
            match command:
                case m.Prepare(node):
                    work = self.works[node]
                    assert work.on_exit or all(need in self.statuses for need in work.needs)
                    self.preparing.append(node)
                case m.Submit():
                    self.batches[command.batch] = command
                case m.Finish(node, status):
                    assert node not in self.statuses
                    self.statuses[node] = status
                case m.BeginExits(status):
                    self.exit_status = status
                case m.Stop(status):
                    assert not self.batches and self.statuses.keys() == self.works.keys()
                    self.status = status
        self.check_limits()

    def check_limits(self):
        works = [self.works[batch.node] for batch in self.batches.values()]
        assert sum(work.demand is not None for work in works) <= self.slots
        for target, count in Counter(work.target for work in works).items():
            assert count <= (self.limits.get(target) or count)
        for node, count in Counter(work.id for work in works).items():
            assert count <= (self.works[node].options.max_parallel or count)
        gpus = [gpu for batch in self.batches.values() for gpu in batch.grant.gpus]
        assert len(gpus) == len(set(gpus))

    def prepare(self, node, tasks=1, **more):
        self.preparing.remove(node)
        self.tell(m.Prepared(node, range(tasks), max(tasks, 1), **more))

    def batches_of(self, node):
        return [batch for batch in self.batches.values() if batch.node == node]

    def end(self, node, outcome="done", seconds=0.001, now=0, only=None):
        batch = self.batches_of(node)[0]
        for task in list(batch.attempts)[:only]:
            self.tell(m.TaskEnded(batch.batch, task, outcome, seconds, now))
        del self.batches[batch.batch]
        self.tell(m.BatchEnded(batch.batch))
        return batch

    def do(self, node, outcome="done"):
        self.prepare(node)
        self.end(node, outcome)


def mapped(name, demand=Demand(), **options):  # noqa: B008
    return m.Work(name, options=Options(**options), is_map=True, demand=demand)


def test_a_failure_blocks_only_what_depends_on_it():
    run = Run(m.Work("a"), m.Work("b", ["a"]), m.Work("c", ["b"]), m.Work("other"))
    run.do("a", "failed")
    run.do("other")
    assert run.statuses == {"a": "failed", "b": "blocked", "c": "blocked", "other": "ran"}
    assert run.status == "failed"


def test_a_skip_passes_down_a_long_chain_and_the_run_succeeds():
    run = Run(m.Work("0"), *(m.Work(str(n + 1), [str(n)]) for n in range(5000)))
    run.do("0", "skipped")
    assert (set(run.statuses.values()), run.status) == ({"skipped"}, "succeeded")


def test_retries_back_off_and_hold_no_slot():
    run = Run(m.Work("a", options=Options(retries=2)))
    run.do("a", "failed")
    assert (run.scheduler.next_wake, run.batches) == (0.25, {})
    run.tell(m.Tick(0.25))
    assert run.end("a", "failed", now=1).attempts == {0: 2}
    assert run.scheduler.next_wake == 1.5
    run.tell(m.Tick(1.5))
    run.end("a", "failed")
    assert run.status == "failed"


def test_a_batch_that_ends_early_costs_no_attempt():
    run = Run(m.Work("a", demand=None))
    run.prepare("a", as_jobs=True)
    run.end("a", only=0)
    assert run.end("a").attempts == {0: 1}
    assert run.status == "succeeded"


@pytest.mark.parametrize(
    ("allowed", "status"), [(1, "failed"), (2, "ran"), (0.4, "failed"), (0.5, "ran")]
)
def test_allowed_failures(allowed, status):
    run = Run(mapped("a", allow_failures=allowed), slots=1)
    run.prepare("a", 4)
    for outcome in ("failed", "done", "failed", "done"):
        run.end("a", outcome, seconds=10)
    assert run.statuses == {"a": status}


@pytest.mark.parametrize(
    ("seconds", "as_jobs", "batches"),
    [(1e-4, False, 12), (1e-4, True, 3), (600, True, 1000), (1, False, 1000)],
)
def test_batches_follow_measured_time(seconds, as_jobs, batches):
    run = Run(mapped("a", None if as_jobs else Demand()))
    run.prepare("a", 1000, as_jobs=as_jobs)
    sizes = []
    while run.batches:
        sizes.append(len(run.end("a", seconds=seconds).attempts))
    assert sum(sizes) == 1000
    assert batches / 2 <= len(sizes) <= batches * 2


def test_long_items_get_their_jobs_without_waiting_for_the_first_to_end():
    run = Run(mapped("a", None, max_parallel=8))
    run.prepare("a", 20, as_jobs=True)
    assert len(run.batches) == 2
    run.tell(m.BatchStarted(1, now=100))
    run.tell(m.Tick(100 + PROBE_SECONDS))
    assert [len(batch.attempts) for batch in run.batches.values()] == [1] * 8


def test_jobs_of_an_earlier_driver_are_not_submitted_again():
    run = Run(mapped("a", None))
    run.prepare("a", 4, as_jobs=True, under_way=[[0, 2], [3]])
    assert [list(batch.attempts) for batch in run.batches.values()] == [[0, 2], [3]]
    run.end("a", "reused")
    run.end("a", "reused")
    assert list(run.end("a", "reused").attempts) == [1]
    assert run.statuses == {"a": "reused"}


def test_gpus_are_handed_out_and_their_queue_holds_up_nothing_else():
    run = Run(mapped("gpu", Demand(gpus=1)), m.Work("cpu"), slots=4, cores=4, gpus=["3", "7"])
    run.prepare("gpu", 3)
    run.prepare("cpu")
    assert [batch.grant.gpus for batch in run.batches.values()] == [("3",), ("7",), ()]
    run.end("gpu", seconds=10)
    assert [batch.grant.gpus for batch in run.batches_of("gpu")] == [("7",), ("3",)]


@pytest.mark.parametrize("large", [Demand(cpus=4), Demand(memory=100)])
def test_a_large_step_is_not_starved(large):
    small = Demand(memory=1)
    works = m.Work("a", demand=small), m.Work("large", demand=large), m.Work("b", demand=small)
    run = Run(*works, slots=4, cores=4, memory=100)
    for work in works:
        run.prepare(work.id)
    for expected in ("a", "large", "b"):
        assert [batch.node for batch in run.batches.values()] == [expected]
        run.end(expected)


def test_an_event_costs_the_same_however_many_steps_wait(monkeypatch):
    looks = []
    monkeypatch.setattr(BatchSizer, "lanes", lambda self, allowed: looks.append(1) or allowed)
    names = [str(number) for number in range(200)]
    run = Run(*map(m.Work, names))
    for name in names:
        run.prepare(name)
    for name in names:
        run.end(name)
    assert run.status == "succeeded" and len(looks) < 5 * len(names)


def test_threads_are_shared_out_only_among_steps_that_run_together():
    run = Run(m.Work("a"), m.Work("b"), m.Work("last", ["a", "b"]), slots=8, cores=8)
    run.prepare("a")
    run.prepare("b")
    assert [run.end(name).grant.threads for name in "ab"] == [4, 4]
    run.prepare("last")
    assert run.end("last").grant.threads is None


def test_a_step_has_all_threads_though_the_batch_before_it_is_still_ending():
    run = Run(m.Work("a"), m.Work("b", ["a"]), slots=8, cores=8)
    run.prepare("a")
    run.tell(m.TaskEnded(1, 0, "done", 0.001, 0))
    run.prepare("b")
    assert run.end("b").grant.threads is None


def test_cancelling_spares_exit_steps_once():
    run = Run(m.Work("a"), m.Work("b", ["a"]), m.Work("exit", on_exit=True))
    run.prepare("a")
    run.tell(m.Cancel())
    assert m.Abort(1) in run.log and run.exit_status is None
    run.end("a", only=0)
    assert (run.exit_status, run.preparing) == ("cancelled", ["exit"])
    run.tell(m.Cancel())
    assert (set(run.statuses.values()), run.status) == ({"cancelled"}, "cancelled")


def test_a_dynamic_pipeline_ends_after_the_nodes_that_it_made():
    run = Run(m.Work("loop"), m.Work("after", ["loop"]))
    run.prepare("loop")
    run.tell(m.Expanded("loop", [m.Work("used"), m.Work("aside")], ["used"]))
    run.end("loop")
    run.do("used")
    run.do("aside", "failed")
    run.prepare("loop", 0)
    run.do("after")
    assert (run.statuses["after"], run.status) == ("ran", "failed")


@pytest.mark.parametrize("seed", range(100))
def test_any_run_ends_within_its_limits(seed):
    rng = random.Random(seed)
    demands = [None, Demand(), Demand(cpus=2), Demand(gpus=1), Demand(memory=6)]
    targets = dict(zip("vwxyz", demands, strict=True))
    works = []
    for number in range(12):
        needs = [work.id for work in works if rng.random() < 0.15]
        options = Options(retries=rng.randrange(2), max_parallel=rng.choice([None, 1, 2]))
        target = rng.choice("vwxyz")
        works.append(m.Work(str(number), needs, options, target, True, False, targets[target]))
    run = Run(*works, slots=3, limits={"v": 2, "w": 1}, memory=10, gpus=["0"])
    while run.status is None:
        if rng.random() < 0.004:
            run.tell(m.Cancel())
        elif run.preparing and (not run.batches or rng.random() < 0.5):
            node = rng.choice(run.preparing)
            run.prepare(node, rng.randrange(8), as_jobs=run.works[node].demand is None)
        elif run.batches:
            outcome = rng.choices(["done", "reused", "skipped", "failed"], [20, 2, 2, 1])[0]
            run.end(
                rng.choice([*run.batches.values()]).node, outcome, only=rng.choice([None, 0, 1])
            )
        else:
            run.tell(m.Tick(run.scheduler.next_wake))
    assert run.status == "cancelled" or ("failed" in run.statuses.values()) == (
        run.status == "failed"
    )


def test_it_says_what_each_unfinished_node_waits_for():
    run = Run(
        m.Work("flaky", options=Options(retries=1)),
        mapped("narrow", max_parallel=1),
        m.Work("busy"),
        m.Work("crowded"),
        m.Work("job", target="far", demand=None),
        m.Work("second job", target="far", demand=None),
        m.Work("slow lookup"),
        m.Work("last", ["busy", "job"]),
        m.Work("exit", on_exit=True),
        limits={"far": 1},
    )
    run.do("flaky", "failed")
    run.prepare("narrow", 3)
    run.prepare("busy")
    run.prepare("crowded")
    run.prepare("job", as_jobs=True)
    run.prepare("second job", as_jobs=True)
    assert list(run.scheduler.waits(now=0.05)) == [
        "narrow waits with 2 tasks for its max_parallel of 1",
        "crowded waits with 1 task for a slot of this machine",
        "second job waits with 1 task for room on 'far', which runs 1 at once",
        "slow lookup waits to be looked up",
        "last waits for busy, job",
        "exit waits for all but the exit steps to end",
        "narrow waits for batch 2 on '' to end 1 task, of which 0 is next",
        "busy waits for batch 3 on '' to end 1 task, of which 0 is next",
        "job waits for batch 4 on 'far' to start as a job",
        "flaky waits 0.2s to retry task 0",
    ]
    run.tell(m.BatchStarted(4, now=0))
    assert (
        "job waits for batch 4 on 'far' to end 1 task, of which 0 is next" in run.scheduler.waits(0)
    )
    run.tell(m.Cancel())
    assert "job waits for batch 4 on 'far' to confirm its end" in run.scheduler.waits(0)


def test_a_walk_visits_only_the_nodes_that_a_run_would_prepare():
    answers = {
        "bad": [m.NodeFailed("bad")],
        "skip": [m.Prepared("skip", [], skipped=True)],
        "loop": [m.Expanded("loop", [m.Work("inner")], ["inner"]), m.Prepared("loop", [])],
        "inner": [m.Prepared("inner", [], total=0)],
        "exit": [m.Prepared("exit", [])],
    }
    works = [m.Work("exit", on_exit=True), m.Work("bad"), m.Work("skip"), m.Work("loop")]
    works += m.Work("both", ["skip", "bad"]), m.Work("after", ["skip", "loop"])
    statuses = walk(works, lambda name: answers[name].pop(0))
    assert list(statuses.items()) == [
        ("bad", "failed"),
        ("skip", "skipped"),
        ("both", "blocked"),
        ("inner", "ran"),
        ("loop", "reused"),
        ("after", "skipped"),
        ("exit", "reused"),
    ]
