"""A step may call `sw.run` itself.

The inner run is an ordinary one, whose supervisors watch its tasks. The outer step's observer looks
away meanwhile, and is then told what the inner steps have read, whether they ran or were reused.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from stepwell.authoring.context import TaskScope
from stepwell.execute.forking import has_users_threads
from stepwell.fingerprint.generators import process_generators
from stepwell.fingerprint.state.imports import log
from stepwell.model.graph import Node
from stepwell.model.reads import NESTED_RUN, Read
from stepwell.model.records import Result
from stepwell.model.values import DIR, Value
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.recorder import recorder
from stepwell.observe.process_tree import mark_nested
from stepwell.observe.watch import OuterStep
from stepwell.reports.runs import Run
from stepwell.reuse.decision import setting_reason
from stepwell.reuse.kinds import kind_named
from stepwell.reuse.tasks import Task
from stepwell.runner.walk import GraphWalk


class _Turns:
    """It makes the runs of a step's threads take turns, and hides each from the step's observer.

    Two runs at once would hold each other's sockets open.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._hidden: tuple[Any, list[Any]] = None, []

    def pause(self) -> None:
        """Keep Stepwell's own work out of the step's reads."""
        recorder.emit(Op.PAUSE, "")
        self._hidden = recorder.sink, recorder.around_imports
        recorder.sink, recorder.around_imports = None, []

    def resume(self) -> None:
        recorder.sink, recorder.around_imports = self._hidden
        recorder.emit(Op.RESUME, "")

    def forget(self) -> None:
        """Drop the lock in a fork, which may become a task and run a pipeline in its turn."""
        self.lock = threading.RLock()


_turns = _Turns()
os.register_at_fork(after_in_child=_turns.forget)


@contextmanager
def _between(first: Callable[[], None], last: Callable[[], None]) -> Iterator[None]:
    first()
    try:
        yield
    finally:
        last()


class InnerRun:
    """It is one call of `sw.run` in a step, and makes what that run reads count for the step."""

    def __init__(self, step: TaskScope, name: str) -> None:
        self._step = step
        self._name = name
        self._walk: GraphWalk | None = None

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Make the observer look away. Enter it around all of the run."""
        with _turns.lock:
            if has_users_threads() or os.getpgid(0) != os.getpid():
                self._doubt("beside other threads or processes")
            log.first_folder = ""  # Inner steps stay in the folder of the outer one.
            mark_nested()
            # The step may have made generators since its fork server listed them.
            known = {id(each.source) for each in process_generators()}
            made = process_generators.__wrapped__()
            process_generators().extend(each for each in made if id(each.source) not in known)
            try:
                with _between(_turns.pause, _turns.resume):
                    yield
            except BaseException:
                self._doubt("which didn't start or was broken off")
                raise

    def watched(self) -> AbstractContextManager[None]:
        """Let the observer see the pipeline's body, whose reads are the step's own."""
        return _between(_turns.resume, _turns.pause)

    def keep(self, walk: GraphWalk) -> None:
        """Keep the walk of the inner run, which has every result, for `report`."""
        self._walk = walk

    def report(self, run: Run) -> None:
        """Make the reads of the inner run those of the step."""
        walk = self._walk
        assert walk
        with _turns.lock:
            with _between(_turns.pause, _turns.resume):
                doubt = next(self._doubts(walk, run), None)
            if doubt:
                self._doubt(doubt)
            else:
                self._repeat_all(walk, run)

    def _repeat_all(self, walk: GraphWalk, run: Run) -> None:
        for node in _listings(walk):
            walk.resolver.listing(node.arguments)
        root = walk.setup.current.root
        outer = OuterStep(root, self._step.note)
        for read in {read for _, result in _results(walk) for read in result.reads}:
            kind_named(read.kind).repeat(read.subject, outer)
        for file in {file for _, result in _results(walk) for file in result.written}:
            if not file.appended:
                op = Op.LOOK if file.folder or file.link else Op.READ
                recorder.run(recorder.paths.note, op, str(root / file.path))
        for data in {each.location: each for each in _sources(walk, run)}.values():
            recorder.run(_note_data, data)

    def _doubts(self, walk: GraphWalk, run: Run) -> Iterator[str]:
        """Say why the step's result can't be checked later, if it can't."""
        failures = (each.failures for each in walk.graph.results.values())
        if run.status != "succeeded" or any(failures):
            yield "in which a step failed"
        if any(node.kind == "dynamic" for node in walk.graph.nodes.values()):
            yield "which has a dynamic pipeline"
        for step in run.steps:
            if step._record.notes:
                yield f"whose step '{step.id}' has a note"
        for task, result in _results(walk):
            yield from _doubts_about(walk, task, result)
        for data in _sources(walk, run):
            if data.url or not walk.setup.store.local_files.is_unchanged(data):
                yield f"whose input {data.name} is remote or has changed"
        for node in _listings(walk):
            where = node.arguments["where"]
            if "://" in where.text + where.location:
                yield "which lists remote files"

    def _doubt(self, why: str) -> None:
        recorder.emit(Op.UNCHECKABLE, f"'{self._name}', {why}", NESTED_RUN.name)


def _doubts_about(walk: GraphWalk, task: Task, result: Result) -> Iterator[str]:
    node = task.call.node
    if setting_reason(task.call) or node.options.max_age is not None:
        yield f"whose step '{node.id}' is set to run again"
    if walk.decider.is_outdated(result, task):
        yield f"which changed what its step '{node.id}' had read"
    if any(not _can_be_repeated(read, task) for read in result.reads):
        yield f"whose step '{node.id}' reads what only that run can check"


def _can_be_repeated(read: Read, task: Task) -> bool:
    kind = kind_named(read.kind)
    return kind.can_repeat(read.subject) and kind.is_visible(read.subject, task.call.visibility)


def _results(walk: GraphWalk) -> list[tuple[Task, Result]]:
    return [each for results in walk.graph.results.values() for each in results.kept]


def _listings(walk: GraphWalk) -> list[Node]:
    made = (walk.graph.nodes[name] for name in walk.graph.usable)
    return [node for node in made if node.kind == "files"]


def _sources(walk: GraphWalk, run: Run) -> Iterator[Value]:
    """Yield the user's files and folders that the inner run has passed around or returned."""
    values = [value for task, _ in _results(walk) for value in task.arguments.values()]
    values += filter(None, [run._record.result])
    unique = {id(value): value for value in values}.values()
    return (data for value in unique for data in value.data() if data.location)


def _note_data(data: Value) -> None:
    if data.codec != DIR:
        recorder.paths.note(Op.READ, data.location)
        return
    for folder, _, names in os.walk(data.location, followlinks=True):
        recorder.paths.listed(folder)
        for name in names:
            recorder.paths.note(Op.READ, os.path.join(folder, name))
