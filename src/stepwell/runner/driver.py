"""The loop of a run: it does what the scheduler asks, and tells it what came of that."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from stepwell.backends.local.backend import LocalBackend
from stepwell.jobs import events as n
from stepwell.jobs.batches import Batches
from stepwell.model.attempts import Remains
from stepwell.model.durations import format_seconds
from stepwell.model.errors import DamagedError, StepwellError, UsageError
from stepwell.model.graph import Graph, Node, references
from stepwell.model.records import Failure, FailureKind, RunStatus, StepRecord
from stepwell.reports.progress import Progress
from stepwell.runner.interrupts import Interrupted, Interrupts
from stepwell.runner.leftovers import check_leftovers
from stepwell.runner.preparing import prepare
from stepwell.runner.recorder import StepRecorder
from stepwell.runner.session import Session
from stepwell.scheduler import messages as m
from stepwell.scheduler.dispatch import Capacity
from stepwell.scheduler.messages import Demand
from stepwell.scheduler.scheduler import Scheduler
from stepwell.store.journals import Journal

_IDLE_SECONDS = 0.5
_MOST_MENDINGS = 3


class Driver:
    def __init__(
        self,
        session: Session,
        journal: Journal,
        progress: Progress,
        backend: LocalBackend,
        capacity: Capacity,
    ) -> None:
        self._session = session
        self._journal = journal
        self._progress = progress
        limits = {name: each.max_parallel for name, each in session.traced.settings.compute.items()}
        self._new_scheduler = partial(Scheduler, capacity, limits)
        self._scheduler = self._new_scheduler()
        self._mendings = 0
        self._news: SimpleQueue[n.News | m.Cancel] = SimpleQueue()
        self._commands: deque[m.SchedulerCommand] = deque()
        self._batches = Batches(session, backend, self._news.put)
        self._interrupts = Interrupts(lambda: self._news.put(m.Cancel()))
        journal.on_cancel = lambda: self._news.put(m.Cancel())
        self._ledgers: dict[str, StepRecorder] = {}
        self._journaled: dict[str, None] = {}
        self._working: dict[str, StepRecorder] = {}
        self._uncounted: dict[
            StepRecorder, float
        ] = {}  # when running maps' new counts are journaled
        self._status: RunStatus = "running"

    @property
    def records(self) -> list[StepRecord]:
        """In the journal's order, which is the one that later reports have."""
        ledgers = (self._ledgers[name] for name in self._journaled)
        return [each.record for each in ledgers if each.node.is_step or each.record.failure]

    def run(self) -> RunStatus:
        with self._interrupts.caught():
            try:
                self._tell(m.Added(self._enter(self._session.nodes)))
                while self._status == "running":
                    self._turn()
            finally:
                self._journal.run.survivors = self._batches.close()
                for job in self._journal.run.survivors:
                    self._progress.warn(f"the job {job} may still be running")
        return self._status

    def _turn(self) -> None:
        # News comes first, so that a free slot doesn't wait behind a long series of lookups.
        starting = self._commands and not isinstance(self._commands[0], m.Prepare)
        if not starting and (news := self._next_news()) is not None:
            _NEWS[type(news)](self, news)
        elif self._commands:
            command = self._commands.popleft()
            _COMMANDS[type(command)](self, command)
        if (wake := self._scheduler.next_wake) is not None and wake <= time.monotonic():
            self._tell(m.Tick(time.monotonic()))
        for ledger in [each for each, due in self._uncounted.items() if due <= time.time()]:
            del self._uncounted[ledger]
            self._record(ledger)

    def _next_news(self) -> n.News | m.Cancel | None:
        if self._commands:
            return None if self._news.empty() else self._news.get()
        wake = self._scheduler.next_wake
        patience = _IDLE_SECONDS if wake is None else max(0, wake - time.monotonic())
        try:
            return self._news.get(timeout=min(patience, _IDLE_SECONDS))
        except Empty:
            for ledger in self._working.values():
                ledger.log.upload_if_due()
            return None

    def _tell(self, event: m.SchedulerEvent) -> None:
        commands = self._scheduler.handle(event)
        # A node is prepared only after all that was decided before, its inputs' ends included.
        self._commands.extendleft(c for c in reversed(commands) if not isinstance(c, _DEFERRED))
        self._commands.extend(c for c in commands if isinstance(c, _DEFERRED))

    def _enter(self, nodes: Iterable[Node]) -> list[m.Work]:
        ledgers = [self._new_ledger(node) for node in nodes]
        for ledger in ledgers:
            if earlier := self._ledgers.get(ledger.node.id):
                ledger.earlier = earlier.record
            self._ledgers[ledger.node.id] = ledger
            self._publish(ledger)
        return [self._work(each.node) for each in ledgers]

    def _new_ledger(self, node: Node) -> StepRecorder:
        return StepRecorder(self._session, node)

    def _work(self, node: Node) -> m.Work:
        # In an exported run, the others have ended in earlier tasks.
        needs = [name for name in node.needs() if name in self._ledgers]
        site = self._session.site(node)
        target, demand = (site.name, site.demand) if site else ("", Demand())
        is_map = node.kind == "map"
        return m.Work(node.id, needs, node.options, target, is_map, node.on_exit, demand)

    def _publish(self, ledger: StepRecorder) -> None:
        if ledger.node.is_step or ledger.record.failure:
            self._record(ledger)
            self._progress.step(ledger.record)

    def _record(self, ledger: StepRecorder) -> None:
        self._journaled[ledger.node.id] = None
        self._journal.append(ledger.refresh())

    def _prepare(self, command: m.Prepare) -> None:
        ledger = self._ledgers[command.node]
        if ledger.record.status == "cancelled":
            return
        try:
            prepared = prepare(self._session, ledger, self._batches, self._interrupts)
            self._session.changes.review(ledger.node, self._session.outcomes.get(command.node))
            self._tell(prepared)
        except Interrupted:
            self._cancel(m.Cancel())
        except StepwellError as error:
            self._break_off(ledger, error)

    def _break_off(self, ledger: StepRecorder, error: StepwellError) -> None:
        message = f"{error.where or ledger.node.where}: {error.message}"
        kind: FailureKind = "damaged" if isinstance(error, DamagedError) else "input"
        ledger.break_off(Failure(kind, message, hint=error.hint))
        self._tell(m.NodeFailed(ledger.node.id))

    def _submit(self, command: m.Submit) -> None:
        ledger = self._working[command.node] = self._ledgers[command.node]
        if is_first := ledger.record.status == "waiting":
            ledger.record.status, ledger.record.started = "running", time.time()
        together = [command]
        while self._commands and isinstance(following := self._commands[0], m.Submit):
            if following.node != command.node:
                break
            together.append(following)
            self._commands.popleft()
        self._batches.submit(together)
        if is_first:
            self._publish(ledger)

    def _abort(self, command: m.Abort) -> None:
        self._batches.abort(command.batch)

    def _retrying(self, command: m.Retrying) -> None:
        ledger = self._ledgers[command.node]
        failure = ledger.take_failure(command.task)
        task = self._session.outcomes[command.node].tasks[command.task]
        attempts = ledger.node.options.retries + 1
        text = (
            f"attempt {command.attempt - 1} of {attempts} failed: {failure.message}; "
            f"trying again in {format_seconds(command.delay)}"
        )
        if ledger.node.is_step:
            ledger.write_failure(task, failure, f"{text}\n")
        self._progress.notice(f"{ledger.label(task)}: {text}")

    def _finish(self, command: m.Finish) -> None:
        ledger = self._ledgers[command.node]
        self._working.pop(command.node, None)
        self._uncounted.pop(ledger, None)
        ledger.finish(command.status)
        if ledger.node.is_step and command.status in ("ran", "reused"):
            self._session.usable[command.node] = self._session.outcomes[command.node]
        if ledger.node.is_step:
            ledger.write_folder()
        self._publish(ledger)

    def _settle(self, command: m.BeginExits) -> None:
        met_damage = any(ledger.met_damage for ledger in self._ledgers.values())
        if met_damage and command.status != "cancelled" and self._mendings < _MOST_MENDINGS:
            self._mend()
            return
        self._session.settle(command.status)
        self._journal.flush()  # exit steps may look at the run

    def _mend(self) -> None:
        """Go through the graph again. Only what was damaged, and what depends on that, will run."""
        self._mendings += 1
        self._progress.notice("A stored object is damaged, so the step that made it runs again.")
        self._session.start_over()
        self._commands.clear()
        self._scheduler = self._new_scheduler()
        self._tell(m.Added(self._enter(self._session.nodes)))

    def _stop(self, command: m.Stop) -> None:
        self._status = command.status

    def _printed(self, news: n.Printed) -> None:
        ledger = self._ledgers[news.task.call.node.id]
        if ledger.node.is_step:
            ledger.write_output(news.task, news.text)
            ledger.log.upload_if_due()
        self._progress.output(ledger.label(news.task), news.text)

    def _debugging(self, news: n.Debugging) -> None:
        self._progress.pause()

    def _filed(self, news: n.TasksFiled) -> None:
        ledger = self._ledgers[news.submit.node]
        if ledger.record.status != "running":
            for filed in news.filed:
                outputs = filed.result.outputs if filed.result else filed.report.outputs
                remains = Remains(filed.task.index, filed.report.metrics, outputs)
                if remains.metrics or remains.outputs:
                    self._stopped(n.Stopped(filed.task, remains))
            return
        taken = news.filed
        if news.inherited:
            # Its job has the project as it was. A task that isn't heard of is started again.
            is_outdated = self._session.judge.is_outdated
            taken = [f for f in taken if not (f.result and is_outdated(f.result, f.task))]
        try:
            ledger.add_filed(taken, news.submit.attempts)
            self._session.changes.review(ledger.node, self._session.outcomes[ledger.node.id])
        except (DamagedError, UsageError) as error:
            self._break_off(ledger, error)
            return
        site = self._session.site(ledger.node)
        for filed in taken:
            report = filed.report
            if report.graph and report.outcome == "done":
                self._expand(ledger, report.graph)
            if filed.result and site and (site.ships_code or filed.reused):
                self._session.bring_back(filed.result.written, "reused" if filed.reused else "ran")
            is_reused = filed.reused and (report.outcome == "done" or ledger.node.kind == "map")
            outcome: m.TaskEnding = "reused" if is_reused else report.outcome
            batch, now = news.submit.batch, time.monotonic()
            self._tell(m.TaskEnded(batch, report.index, outcome, report.seconds, now))
        if ledger.node.kind == "map":
            self._count(ledger)

    def _count(self, ledger: StepRecorder) -> None:
        self._progress.step(ledger.counted())
        # Less often as a map goes on, since on a bucket each line may cost a segment.
        now = time.time()
        self._uncounted.setdefault(ledger, now + max(1, (now - ledger.record.started) / 50))

    def _stopped(self, news: n.Stopped) -> None:
        ledger = self._ledgers[news.task.call.node.id]
        if ledger.node.is_step:
            ledger.add_remains(news.task, news.remains)
            if ledger.record.status != "running":  # a step is ended before its tasks have stopped
                ledger.write_folder()
                self._record(ledger)

    def _refused(self, news: n.Refused) -> None:
        ledger = self._ledgers[news.node]
        if ledger.record.status == "running":
            ledger.break_off(news.failure)
            self._tell(m.NodeFailed(news.node))

    def _notice(self, news: n.Notice) -> None:
        self._progress.notice(news.text)

    def _expand(self, ledger: StepRecorder, graph: Graph) -> None:
        try:
            check_leftovers(self._session, ledger.node, graph)
            self._session.wiring.expand(ledger.node, graph)
            works = self._enter(graph.nodes)
        except StepwellError as error:
            self._break_off(ledger, error)
        else:
            self._tell(m.Expanded(ledger.node.id, works, references(graph.result)))

    def _batch_ended(self, news: m.BatchEnded) -> None:
        self._batches.ended(news.batch)
        self._progress.resume()
        self._tell(news)

    def _crashed(self, news: n.Crashed) -> None:
        raise news.error

    def _cancel(self, news: m.Cancel) -> None:
        self._progress.notice("Cancelling.")
        self._tell(news)


_DEFERRED = (m.Prepare, m.BeginExits, m.Stop)
_COMMANDS: dict[type, Callable[[Driver, Any], None]] = {
    m.Prepare: Driver._prepare,
    m.Submit: Driver._submit,
    m.Abort: Driver._abort,
    m.Retrying: Driver._retrying,
    m.Finish: Driver._finish,
    m.BeginExits: Driver._settle,
    m.Stop: Driver._stop,
}
_NEWS: dict[type, Callable[[Driver, Any], None]] = {
    n.Printed: Driver._printed,
    n.Debugging: Driver._debugging,
    n.TasksFiled: Driver._filed,
    n.Stopped: Driver._stopped,
    n.Crashed: Driver._crashed,
    n.Refused: Driver._refused,
    n.Notice: Driver._notice,
    m.BatchStarted: Driver._tell,
    m.BatchEnded: Driver._batch_ended,
    m.Cancel: Driver._cancel,
}
