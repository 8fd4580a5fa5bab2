"""These tests run the real driver, walk, recorders and store in process, with no task process."""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import stepwell as sw
from stepwell.config.settings import load_settings
from stepwell.execute.executor import Executor, Printed, TasksEnded
from stepwell.loading.program import Program
from stepwell.loading.request import RunRequest
from stepwell.model.records import Failure, Result
from stepwell.model.tasks import TaskOutcome
from stepwell.reports.progress import Progress
from stepwell.reuse.tasks import PYTHON, RULES
from stepwell.runner.driver import Driver
from stepwell.runner.plan import plan_run
from stepwell.runner.recorder import RunRecorder
from stepwell.runner.run import ending, new_run_record
from stepwell.runner.state import set_up
from stepwell.runner.traced import trace
from stepwell.runner.walk import GraphWalk
from stepwell.scheduler.dispatch import Capacity
from stepwell.scheduler.messages import BatchEnded
from stepwell.store.store import Store

HERE = Path(__file__).parent


class InlineExecutor(Executor):
    """It calls steps at once. A test may take over the batches of a step, by its id in `script`."""

    def __init__(self, walk, script):
        self.walk, self.script = walk, script
        self.started, self.open, self.survivors = [], {}, []

    def connect(self, post):
        self.post = post
        return self

    def prepare(self, prepared, tasks, literals):
        return prepared

    def submit(self, batches):
        for batch in batches:
            self.open[batch.id] = batch
            self.started += [(task.call.node.id, task.index, task.attempt) for task in batch.tasks]
            self.script.get(batch.call.node.id, InlineExecutor.run)(self, batch)

    def abort(self, batch):
        if batch in self.open:
            self.script.get("abort", InlineExecutor.end)(self, self.open[batch])

    def close(self):
        return self.survivors

    def run(self, batch):
        self.end(batch, *map(self.outcome, batch.tasks))

    def end(self, batch, *outcomes):
        if outcomes:
            self.post(TasksEnded(batch.id, list(zip(batch.tasks, outcomes, strict=False))))
        del self.open[batch.id]
        self.post(BatchEnded(batch.id))

    def outcome(self, task, log=b"", **fields):
        """Call the task's function, and store its result with these fields."""
        setup, resolver, call = self.walk.setup, self.walk.resolver, task.call
        outcome = TaskOutcome(task.index, "done", task.attempt, seconds=1, log=log, keys=[task.key])
        if log:
            self.post(Printed(task, log))
        try:
            arguments = {name: resolver.load(value) for name, value in task.arguments.items()}
            value = resolver.packer.pack(call.function(**arguments))
        except sw.Skip:
            outcome.status, value = "skipped", None
        except ValueError as error:
            outcome.fail(Failure("error", f"ValueError: {error}"))
            return outcome
        code, inputs = (
            setup.store.objects.put(task.code.description),
            setup.current.keys.inputs(task),
        )
        origin = setup.run_id, call.node.id, time.time(), 1
        outcome.result = Result(
            task.key, PYTHON, code, inputs, *origin, value, rules=RULES, **fields
        )
        outcome.result.log = setup.store.values.of_bytes(log) if log else None
        setup.store.results.put([outcome.result])
        return outcome


class InProcess:
    """It runs and plans a test's pipelines in one store."""

    def __init__(self, folder):
        self.folder = folder / "store"
        self._settings = load_settings(folder, None, str(self.folder))._replace(root=HERE)

    def run(self, pipeline, script=None, slots=2, items=None, collector=None, **params):
        with (
            self._traced(pipeline, params) as traced,
            closing(Store(str(self.folder), HERE, create=True)) as store,
            closing(GraphWalk(set_up(traced, store), print)) as walk,
        ):
            run, progress = new_run_record(walk.setup), Progress()
            journal, executor = store.journals.begin(run), InlineExecutor(walk, script or {})
            recorders = RunRecorder(walk.setup, journal, progress)
            new_recorder = collector and partial(collector, recorders)
            executor.driver = Driver(
                walk, recorders, Capacity(slots, 2), executor.connect, new_recorder
            )
            with closing(journal), ending(run, lambda: recorders.steps):
                run.status = executor.driver.run(traced.graph.nodes, items)
            steps = {step.id: step for step in store.journals.steps(run)}
            assert [(s.id, s.status) for s in recorders.steps] == [
                (s.id, s.status) for s in steps.values()
            ]
            return SimpleNamespace(
                record=run,
                steps=steps,
                statuses={name: step.status for name, step in steps.items()},
                started=executor.started,
                result=walk.resolver.load(walk.result()),
                folder=lambda name: self.folder / steps[name].folder,
            )

    def plan(self, pipeline, **params):
        with self._traced(pipeline, params) as traced:
            return {line.id: line for line in plan_run(traced, print)}

    def _traced(self, pipeline, params):
        return trace(pipeline, Program(HERE), self._settings, RunRequest(params))


@pytest.fixture
def inline(tmp_path, only_this_module):
    return InProcess(tmp_path)
