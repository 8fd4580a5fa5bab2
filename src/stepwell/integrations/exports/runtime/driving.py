"""Seeing one part of the graph through, with the driver that an ordinary run has."""

import math
from typing import TypeVar

from stepwell.backends.local import machine
from stepwell.backends.local.backend import LocalBackend
from stepwell.integrations.exports.runtime import maps
from stepwell.integrations.exports.runtime.ending import Bookkeeper
from stepwell.integrations.exports.runtime.exchange import Ending
from stepwell.integrations.exports.runtime.parts import inherited
from stepwell.integrations.exports.runtime.session import TaskSession
from stepwell.model.errors import DamagedError, StepwellError, StorageError
from stepwell.model.records import Failure, FailureKind, StepStatus
from stepwell.reports.progress import Progress
from stepwell.runner.driver import Driver
from stepwell.runner.interrupts import Interrupts
from stepwell.runner.preparing import reuse
from stepwell.runner.recorder import StepRecorder
from stepwell.scheduler.dispatch import Capacity
from stepwell.store.platform_runs import TaskJournal

D = TypeVar("D", bound=Driver)


class PartRunner:
    def __init__(
        self,
        session: TaskSession,
        journal: TaskJournal,
        progress: Progress,
        backend: LocalBackend,
    ) -> None:
        self._session, self._journal, self._progress = session, journal, progress
        self._backend = backend
        self._node = session.part.node
        self.books = Bookkeeper(session, journal)
        self._exchange = self.books.exchange
        self.batches = 0  # that a split has made

    def run(self, batch: int) -> StepStatus:
        """`running` if the step goes on in other tasks."""
        session, role = self._session, self._session.order.role
        session.was_cancelled = self._journal.was_cancelled
        self.books.catch_up()
        self._forget_earlier_try()
        if role == "batch":
            return self._run_batch(batch)
        try:
            status = self._gather() if role == "gather" else self._begin()
            # Every task can tell what is blocked, and a retry of the cause ends that.
            ending = None if status in ("running", "blocked") else session.ending(status)
        except StepwellError as error:
            status = self._end("failed", error)
            ending = Ending(status)
        self._journal.flush()
        if ending:
            self._exchange.put(self._node.id, ending)
        return status

    def _forget_earlier_try(self) -> None:
        """The platform may be retrying the task, after which it runs the exit steps again."""
        session, name = self._session, self._node.id
        outdated = [
            n for n, p in session.parts.items() if p.node.on_exit and not self._node.on_exit
        ]
        if session.order.role in ("whole", "split"):
            earlier = self.books.steps().get(name)
            session.resumed = bool(earlier and earlier.status in ("running", "failed", "cancelled"))
            self._exchange.remove(maps.Split, name)
            outdated.append(name)
        for each in outdated:
            if session.endings.pop(each, None):
                self._exchange.remove(Ending, each)

    def _begin(self) -> StepStatus:
        session, part = self._session, self._session.part
        if self._node.on_exit:
            self.books.give_up_on_the_rest()
        elif session.was_cancelled:
            return self._end("cancelled")
        elif status := self._inherited():
            return self._end(status)
        session.bring_upstream_files()
        for listing in part.listings:
            session.make_listing(listing)
        return self._split() if session.order.role == "split" else self._run_whole()

    def _inherited(self) -> StepStatus | None:
        statuses = self._session.statuses()
        needs = {name: statuses[name] for name in self._session.part.needs}
        status = inherited(needs.values())
        if missing := [name for name in needs if needs[name] == "waiting" and status != "blocked"]:
            raise self._unheard(f"the step '{missing[0]}'")
        return status

    def _unheard(self, what: str) -> StorageError:
        return StorageError(
            f"{self._session.store.volume.url()} has nothing from {what} of this run",
            "All tasks must see the same store: a bucket, or a folder that they all mount.",
        )

    def _end(self, status: StepStatus, error: StepwellError | None = None) -> StepStatus:
        ledger = StepRecorder(self._session, self._node)
        if error:
            kind: FailureKind = "damaged" if isinstance(error, DamagedError) else "input"
            message = f"{error.where or self._node.where}: {error.message}"
            ledger.break_off(Failure(kind, message, hint=error.hint))
        self.books.close(ledger, status)
        self._progress.step(ledger.record)
        return status

    def _driver(self, kind: type[D]) -> D:
        order, cores = self._session.order, machine.usable_cores()
        # A target's resources are those of one step, and the task has no more.
        slots = 1 if order.resources or order.role == "batch" else cores
        cores = max(cores, math.ceil(order.resources.get("cpus", 0)))
        capacity = Capacity(slots, cores, gpus=machine.usable_gpus())
        return kind(self._session, self._journal, self._progress, self._backend, capacity)

    def _run_whole(self) -> StepStatus:
        driver = self._driver(Driver)
        ended = driver.run()
        if ended in ("failed", "cancelled"):
            return ended
        if self._node.is_step:
            return driver.records[0].status
        return "ran" if self._node.id in self._session.usable else "skipped"

    def _split(self) -> StepStatus:
        session, node = self._session, self._node
        session.listings = {name: session.portable(v) for name, v in session.listings.items()}
        outcomes, ledger = session.tasks(node), maps.ShareLedger(session, node)
        ledger.begin(outcomes)
        batches = maps.batches_of(
            session, reuse(session, ledger, outcomes, Interrupts(lambda: None))
        )
        ledger.record.status = "running"
        self._journal.append(ledger.refresh())
        self._progress.step(ledger.record)
        items, reasons = maps.items_digest(outcomes), list(outcomes.reasons)
        started, self.batches = ledger.record.started, len(batches)
        split = maps.Split(started, items, session.listings, reasons, ledger.share, batches)
        self._exchange.put(node.id, split)
        return "running"

    def _take_split(self) -> maps.Split | None:
        [split] = self._exchange.get(maps.Split, [self._node.id])
        if split:
            self._session.listings = split.listings
            self._session.bring_upstream_files()
        return split

    def _run_batch(self, number: int) -> StepStatus:
        session = self._session
        if not (split := self._take_split()):
            raise self._unheard(f"the task that splits '{self._node.id}'")
        maps.check_items(session, split)
        session.indexes = split.batches[number]
        driver = self._driver(maps.BatchDriver)
        if session.was_cancelled or driver.run() == "cancelled":
            return "cancelled"
        if failure := driver.ledger.record.failure:
            raise StepwellError(failure.message, failure.hint)
        self._exchange.put((self._node.id, number), driver.ledger.share)
        return "running"

    def _gather(self) -> StepStatus:
        session, node = self._session, self._node
        if not (split := self._take_split()):
            # The step ended where it was to be split.
            if (status := session.statuses()[node.id]) == "waiting":
                raise self._unheard(f"the task that splits '{node.id}'")
            return status
        shares = self._exchange.get(maps.Share, [(node.id, n) for n in range(len(split.batches))])
        if None in shares:
            raise self._unheard(f"a batch of '{node.id}'")
        session.resumed = session.endings.pop(node.id, None) is not None
        ledger = StepRecorder(session, node)
        status = maps.gather(session, ledger, split, list(filter(None, shares)))
        self.books.close(ledger, status)
        self._progress.step(ledger.record)
        if status != "failed":
            session.usable[node.id] = session.outcomes[node.id]
        return status
