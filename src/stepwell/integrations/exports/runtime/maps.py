"""A map in several tasks: one looks its items up, batches run the rest, and one gathers them."""

import time
from collections.abc import Sequence

from msgspec import Struct

from stepwell.execute.monitor.results import TaskOutcome
from stepwell.integrations.exports.runtime.session import TaskSession
from stepwell.jobs.inbox import filed_from
from stepwell.jobs.mailbox import Done
from stepwell.model.errors import UsageError
from stepwell.model.graph import Node
from stepwell.model.records import Reason, Result, StepStatus
from stepwell.model.values import Value
from stepwell.reuse.tasks import Task
from stepwell.runner.driver import Driver
from stepwell.runner.outcomes import Outcomes
from stepwell.runner.recorder import Item, StepRecorder
from stepwell.runner.session import Session
from stepwell.store.trees import digest_of

_BATCHES = 8  # without `max_parallel`


class Share(Struct, omit_defaults=True):
    """What became of some of a map's items."""

    done: dict[int, Done] = {}
    attempts: dict[int, int] = {}
    log: bytes = b""  # of those that ran


class Split(Struct):
    started: float
    items: str  # a digest, as every task works them out again
    listings: dict[str, Value]  # as they were then
    reasons: list[Reason]
    reused: Share
    batches: list[list[int]]


class ShareLedger(StepRecorder):
    """Keeps what it is told for the task that gathers, which alone writes the step's folder."""

    def __init__(self, session: Session, node: Node) -> None:
        super().__init__(session, node)
        self.share = Share()
        self._log = bytearray()

    def add_reused(self, hits: Sequence[tuple[Task, Result]]) -> None:
        for task, result in hits:
            self.share.done[task.index] = Done(task.index, "done", reused=True, result=result)

    def add_filed(self, filed: Sequence[TaskOutcome], attempts: dict[int, int]) -> None:
        super().add_filed(filed, attempts)
        for each in filed:
            done = Done.of(each, self._store)
            if earlier := self.share.done.get(done.index):
                done.seconds += earlier.seconds
            self.share.done[done.index], self.share.attempts[done.index] = (
                done,
                attempts[done.index],
            )

    def finish(self, status: StepStatus) -> None:
        self.counted().status, self.record.seconds = status, time.time() - self.record.started
        self.share.log = bytes(self._log)

    def write_folder(self) -> None:
        pass

    def _append_log(self, text: bytes) -> None:
        self._log += text

    def _set_log_aside(self) -> None:
        pass

    def _write_items(self, items: Sequence[Item]) -> None:
        pass


class BatchDriver(Driver):
    ledger: ShareLedger

    def _new_ledger(self, node: Node) -> StepRecorder:
        self.ledger = ShareLedger(self._session, node)
        return self.ledger

    def _record(self, ledger: StepRecorder) -> None:
        """The journal has one entry for the whole map."""


def items_digest(outcomes: Outcomes) -> str:
    return digest_of([task.item.digest for task in outcomes.tasks if task.item])


def check_items(session: TaskSession, split: Split) -> Outcomes:
    node = session.part.node
    outcomes = session.tasks(node)
    is_comparable = not any(task.item and task.item.unhashable for task in outcomes.tasks)
    total = len(split.reused.done) + sum(map(len, split.batches))
    if len(outcomes.tasks) != total or (is_comparable and items_digest(outcomes) != split.items):
        raise UsageError(
            f"the items of '{node.id}' differ between its tasks",
            "Every task traces the pipeline's body again. Make the items in a step.",
            node.where,
        )
    return outcomes


def batches_of(session: TaskSession, to_run: Sequence[Task]) -> list[list[int]]:
    """Each runs one item at a time, so their number is the most at once."""
    limits = session.part.node.options.max_parallel, session.order.max_parallel
    count = min(len(to_run), min(filter(None, limits), default=_BATCHES))
    return [[task.index for task in to_run[first::count]] for first in range(count)]


def gather(
    session: TaskSession, ledger: StepRecorder, split: Split, shares: Sequence[Share]
) -> StepStatus:
    outcomes = check_items(session, split)
    ledger.begin(outcomes)
    ledger.record.started = split.started
    outcomes.add_reasons(split.reasons)
    for share in (split.reused, *shares):
        ledger.log.append(share.log)
        filed = [
            filed_from(done, outcomes.tasks[i], session.store) for i, done in share.done.items()
        ]
        for each in filed:
            each.reasons = None
        ledger.add_filed(filed, share.attempts)
    if len(outcomes.failures) > ledger.node.options.failures_allowed(len(outcomes.tasks)):
        return "failed"
    return "ran" if not outcomes.tasks or any(share.attempts for share in shares) else "reused"
