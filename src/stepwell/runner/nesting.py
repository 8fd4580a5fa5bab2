"""`sw.run` inside a step.

The inner run is an ordinary one, whose keepers watch its tasks. The outer step's observer looks
away meanwhile, and is then told what the inner steps have read, whether they ran or were reused.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from stepwell.authoring.context import TaskScope
from stepwell.backends.local.forking import has_users_threads
from stepwell.fingerprint.generators import process_generators
from stepwell.fingerprint.state.imports import log
from stepwell.model.graph import Node
from stepwell.model.reads import Read
from stepwell.model.records import Result
from stepwell.model.urls import is_url
from stepwell.model.values import DIR, Value
from stepwell.observe import supervise
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.recorder import recorder
from stepwell.reports.runs import Run
from stepwell.reuse.decision import setting_reason
from stepwell.reuse.tasks import Task
from stepwell.runner.outcomes import Outcomes
from stepwell.runner.session import Session
from stepwell.runner.traced import TracedPipeline
from stepwell.store.store import Store

_OPS = {"file": Op.READ, "path": Op.LOOK, "size": Op.STAT, "link": Op.LSTAT}
# These follow from the code and the arguments of the outer step, which its key has.
_IMPLIED = frozenset({"label", "metric", "metric-step", "seed", "stream", "url"})
# The outer step's host can look these up for itself.
_BY_NAME = frozenset({"library", "module", "program", "remote", "root"})
_STABLE_FACTS = ("step_id", "step_name", "experiment")


class _Turns:
    """The runs of a step's threads take turns, as each would hold the other's sockets open."""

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
        """A fork may become a task, and run a pipeline in its turn."""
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


class _Session(Session):
    """Keeps each result and each listing, for the outer step."""

    def __init__(self, traced: TracedPipeline, store: Store, warn: Callable[[str], None]) -> None:
        super().__init__(traced, store, warn)
        self.results: list[tuple[Task, Result]] = []
        self.listings: list[Node] = []

    def tasks(self, node: Node) -> Outcomes:
        outcomes = super().tasks(node)
        outcomes.results = self.results
        return outcomes

    def _listed(self, node: Node) -> Value:
        self.listings.append(node)
        return super()._listed(node)


class InnerRun:
    """One call of `sw.run` in a step."""

    def __init__(self, step: TaskScope, name: str) -> None:
        self._step = step
        self._name = name
        self._session: _Session | None = None

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Enter it around all of the run."""
        with _turns.lock:
            if has_users_threads() or os.getpgid(0) != os.getpid():
                self._doubt("beside other threads or processes")
            log.first_folder = ""  # inner steps stay in the folder of the outer one
            supervise.is_nested = True
            # The step may have made generators since its warm process listed them.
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
        """Enter it around the pipeline's body, whose reads are the step's own."""
        return _between(_turns.resume, _turns.pause)

    def new_session(
        self, traced: TracedPipeline, store: Store, warn: Callable[[str], None]
    ) -> Session:
        self._session = _Session(traced, store, warn)
        return self._session

    def report(self, run: Run) -> None:
        """Make the reads of the inner run those of the step."""
        session = self._session
        assert session
        with _turns.lock:
            with _between(_turns.pause, _turns.resume):
                doubt = next(self._doubts(session, run), None)
            if doubt:
                self._doubt(doubt)
            else:
                self._repeat_all(session, run)

    def _repeat_all(self, session: _Session, run: Run) -> None:
        for node in session.listings:
            session.resolver.listing(node.arguments)
        for read in {read for _, result in session.results for read in result.reads}:
            self._repeat(read, str(session.root))
        for file in {file for _, result in session.results for file in result.written}:
            if not file.appended:
                op = Op.LOOK if file.folder or file.link else Op.READ
                recorder.run(recorder.paths.note, op, str(session.root / file.path))
        for data in {each.location: each for each in _sources(session, run)}.values():
            recorder.run(_note_data, data)

    def _doubts(self, session: _Session, run: Run) -> Iterator[str]:
        """Say why the step's result can't be checked later, if it can't."""
        if run.status != "succeeded" or any(each.failures for each in session.outcomes.values()):
            yield "in which a step failed"
        if any(node.kind == "dynamic" for node in session.wiring.nodes.values()):
            yield "which has a dynamic pipeline"
        for step in run.steps:
            if step._record.notes:
                yield f"whose step '{step.id}' has a note"
        for task, result in session.results:
            yield from _doubts_about(session, task, result)
        for data in _sources(session, run):
            if is_url(data.location) or not session.store.local_files.is_unchanged(data):
                yield f"whose input {data.name} is remote or has changed"
        for node in session.listings:
            where = node.arguments["where"]
            if "://" in where.text + where.location:
                yield "which lists remote files"

    def _doubt(self, why: str) -> None:
        recorder.emit(Op.UNCHECKABLE, f"'{self._name}', {why}", "nested")

    def _repeat(self, read: Read, root: str) -> None:
        kind, path = read.kind, os.path.normpath(os.path.join(root, read.subject))
        if kind in _OPS:
            recorder.run(recorder.paths.note, _OPS[kind], path, kind != "link")
        elif kind in ("listing", "glob"):
            if kind == "glob":
                path, pattern = os.path.split(path)
                recorder.emit(Op.MATCH, path, [pattern])
            recorder.run(recorder.paths.listed, path)
        elif kind == "env":
            recorder.emit(Op.ENV, read.subject)
        elif kind in _BY_NAME:
            self._step.note(kind, (read.subject,))


def _doubts_about(session: Session, task: Task, result: Result) -> Iterator[str]:
    node = task.call.node
    if setting_reason(task.call) or node.options.max_age is not None:
        yield f"whose step '{node.id}' is set to run again"
    if session.judge.is_outdated(result, task):
        yield f"which changed what its step '{node.id}' had read"
    if any(not _can_be_repeated(read, task) for read in result.reads):
        yield f"whose step '{node.id}' reads what only that run can check"


def _can_be_repeated(read: Read, task: Task) -> bool:
    if read.kind == "context":
        return read.subject in _STABLE_FACTS
    is_known = read.kind in (*_OPS, *_IMPLIED, *_BY_NAME, "listing", "glob", "env")
    return is_known and task.call.vantage.sees(read.kind, read.subject)


def _sources(session: _Session, run: Run) -> Iterator[Value]:
    """The user's files and folders that the inner run has passed around or returned."""
    values = [value for task, _ in session.results for value in task.arguments.values()]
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
