"""Follows one target's jobs on their engine, from submission to the confirmed end."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from stepwell.backends.protocol import CONFIRM_SECONDS, Backend, JobState
from stepwell.jobs import events as n
from stepwell.jobs.cancelling import Canceller
from stepwell.jobs.inbox import Inbox, Job
from stepwell.jobs.mailbox import Mailbox, Ticket
from stepwell.jobs.submitting import Batch, Submitter
from stepwell.jobs.targets import ComputeTarget
from stepwell.jobs.verdicts import job_failure, was_preempted
from stepwell.model.errors import DamagedError, StepwellError
from stepwell.model.records import Failure, FailureKind
from stepwell.runner.session import Session
from stepwell.scheduler.messages import BatchEnded

# Without a single task ending in between.
MOST_PREEMPTIONS = 25
_UNREACHABLE_SECONDS = 300
_SLOWEST_POLL_SECONDS = 15
_NEWS_SECONDS = 0.25
_PENDING_NOTICE_SECONDS = 10


class JobMonitor:
    """Its methods hand work to its thread, which alone talks to the backend."""

    def __init__(
        self, session: Session, site: ComputeTarget, post: Callable[[n.News], None]
    ) -> None:
        assert site.backend
        self._backend: Backend[Any] = site.backend
        self._session, self._site, self._post = session, site, post
        self._submitter = Submitter(session, site, site.backend)
        self._canceller = Canceller(site.backend)
        self._inbox = Inbox(session.store, site, post)
        self._requests: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._jobs: dict[int, Job] = {}
        self._aborted: set[int] = set()
        self._ended: set[str] = set()  # handles whose arrays have jobs left
        self._survivors: list[Job] = []
        self._preemptions: Counter[tuple[str, int]] = Counter()
        self._suspects: set[str] = set()  # maps with an item that brings its whole job down
        self._next_poll = self._last_change = self._last_answer = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="stepwell-jobs", daemon=True)
        self._thread.start()

    def submit(self, batches: Sequence[Batch]) -> None:
        """Batches of one step, which become one array."""
        self._requests.put(lambda: self._submit(batches))

    def attach(self, batch: Batch, ticket: Ticket, number: int) -> None:
        self._requests.put(lambda: self._follow(batch, ticket, number, inherited=True))

    def abort(self, batch: int) -> None:
        """The second time, nothing is waited for."""
        again = batch in self._aborted
        self._aborted.add(batch)
        self._requests.put((lambda: self._stop_waiting(batch)) if again else self._cancel)

    def dismiss(self, handles: Sequence[str]) -> None:
        """Jobs that nobody follows, and that may hold what new ones wait for."""
        self._requests.put(lambda: self._canceller.cancel(handles))  # confirmed as the run ends

    def forget(self, batch: int) -> None:
        """Its number may be used again."""
        self._aborted.discard(batch)

    def close(self) -> list[str]:
        """Gives the jobs whose end couldn't be confirmed."""
        self._requests.put(None)
        self._thread.join()
        unconfirmed = [*self._survivors, *self._jobs.values()]
        return [f"{job.handle} on '{self._site.name}'" for job in unconfirmed]

    def _run(self) -> None:
        closing = False
        try:
            while self._jobs or not closing:
                is_busy = self._jobs or self._canceller.has_work
                pause = min(_NEWS_SECONDS, self._backend.poll_seconds) if is_busy else None
                with suppress(Empty):
                    request = self._requests.get(timeout=pause)
                    closing = closing or request is None
                    if request:
                        request()
                    if not self._requests.empty():
                        continue
                self._cancel_again()
                self._look()
        except BaseException as error:
            self._post(n.Crashed(error))

    def _submit(self, batches: Sequence[Batch]) -> None:
        first, ticket = batches[0][0], None
        try:
            if first.batch not in self._aborted:
                ticket = self._submitter.submit(batches, one_by_one=first.node in self._suspects)
        except StepwellError as error:
            kind: FailureKind = "damaged" if isinstance(error, DamagedError) else "input"
            message = f"it can't be submitted to '{self._site.name}': {error.message}"
            self._post(n.Refused(first.node, Failure(kind, message, hint=error.hint)))
        for number, batch in enumerate(batches):
            if ticket:
                self._follow(batch, ticket, number, inherited=False)
            else:
                self._post(BatchEnded(batch[0].batch))

    def _follow(self, batch: Batch, ticket: Ticket, number: int, *, inherited: bool) -> None:
        submit, tasks = batch
        mailbox = Mailbox(self._session.store.volume, self._session.run_id, ticket.name)
        job = Job(submit, {task.index: task for task in tasks}, ticket, number, mailbox)
        job.inherited, job.one_by_one = inherited, not inherited and submit.node in self._suspects
        self._jobs[submit.batch] = job
        self._next_poll = self._last_change = self._last_answer = time.monotonic()

    def _cancel(self) -> None:
        """All that were aborted so far, with one call."""
        doomed = [j for b, j in self._jobs.items() if b in self._aborted and j.deadline is None]
        if doomed:
            self._await_end(doomed)
            self._canceller.cancel([job.handle for job in doomed])

    def _cancel_again(self) -> None:
        if taken := set(self._canceller.repeat()):  # so their grace begins only now
            self._await_end([j for j in self._jobs.values() if j.handle in taken and j.deadline])

    def _await_end(self, jobs: list[Job]) -> None:
        self._next_poll = self._last_change = time.monotonic()
        for job in jobs:
            job.deadline = self._last_change + self._site.target.grace + CONFIRM_SECONDS

    def _stop_waiting(self, batch: int) -> None:
        if batch in self._jobs:
            self._jobs[batch].deadline = 0

    def _look(self) -> None:
        now, jobs = time.monotonic(), list(self._jobs.values())
        try:
            if jobs and now >= self._next_poll:
                self._poll(jobs)
            due = [job for job in self._jobs.values() if now >= job.next_read]
            if self._inbox.read(due):
                self._last_change = now
                self._next_poll = min(self._next_poll, now + self._backend.poll_seconds)
        except StepwellError as error:
            self._next_poll = now + self._backend.poll_seconds
            if now - self._last_answer > _UNREACHABLE_SECONDS:
                for job in list(self._jobs.values()):
                    self._give_up(job, Failure("crash", error.message, hint=error.hint))
        for job in list(self._jobs.values()):
            if job.deadline is not None and now > job.deadline:
                self._give_up(job)

    def _poll(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        states = list(zip(jobs, self._backend.poll([job.handle for job in jobs]), strict=True))
        ended = [job for job, state in states if state.phase == "ended"]
        for mailbox in {job.ticket.name: job.mailbox for job in ended if job.tasks}.values():
            mailbox.refresh()
        # After the states, so that all the news of a job that has ended is read.
        self._inbox.read(ended)
        for job, state in states:
            if state.phase == "ended":
                # If it ended while no driver was there, its tasks just start again.
                if job.tasks and job.deadline is None and (job.polled or not job.inherited):
                    self._explain_end(job, state)
                self._tidy(job)
                self._drop(job)
            elif state.phase == "pending" and state.message != job.waits_for:
                self._explain_wait(job, state.message)
            job.polled = True
        idle = min((now - self._last_change) / 10, _SLOWEST_POLL_SECONDS)
        self._last_answer, self._next_poll = now, now + max(self._backend.poll_seconds, idle)

    def _explain_wait(self, job: Job, message: str) -> None:
        if time.monotonic() - job.born > _PENDING_NOTICE_SECONDS:
            job.waits_for = message
            self._post(n.Notice(f"{job.submit.node}: its job waits: {message}"))

    def _explain_end(self, job: Job, state: JobState) -> None:
        node, first = job.submit.node, next(iter(job.tasks))
        failure = job_failure(state, self._site.name, job.handle, job.terminated)
        if was_preempted(state, job.terminated):
            self._preemptions[node, first] += 1
            if self._preemptions[node, first] <= MOST_PREEMPTIONS:
                self._post(n.Notice(f"{node}: its job was pre-empted, and is submitted again"))
                return
        if not job.started and state.cause not in ("memory", "timeout"):
            # Nothing of the step has run, so another attempt or item would fare no better.
            self._post(n.Refused(node, failure))
        elif len(job.tasks) == 1 or job.one_by_one or state.cause == "cancelled":
            self._inbox.fail_current(job, failure)
        else:
            # Its last news may have died with it, so nobody knows which item it was at.
            self._suspects.add(node)
            self._post(n.Notice(f"{node}: {failure.message}; looking for the item that did it"))

    def _give_up(self, job: Job, failure: Failure | None = None) -> None:
        self._survivors.append(job)
        if failure:
            self._post(n.Refused(job.submit.node, failure))
        self._drop(job)

    def _tidy(self, job: Job) -> None:
        self._ended.add(job.handle)
        if self._ended.issuperset(job.ticket.handles):
            self._ended.difference_update(job.ticket.handles)
            with suppress(StepwellError):
                job.mailbox.remove()
            with suppress(StepwellError):
                self._backend.release(job.ticket.handles)

    def _drop(self, job: Job) -> None:
        del self._jobs[job.submit.batch]
        self._last_change = time.monotonic()
        self._post(BatchEnded(job.submit.batch))
