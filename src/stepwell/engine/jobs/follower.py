"""Submits one target's jobs, and follows them through the engine and the store."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from stepwell.backends.protocol import Backend, JobRequest, JobState
from stepwell.engine import news as n
from stepwell.engine.jobs.mailbox import Done, Mailbox, News, Ticket
from stepwell.engine.jobs.packaging import Packager
from stepwell.engine.jobs.verdicts import job_failure, was_preempted
from stepwell.engine.session import Session
from stepwell.engine.sites import Site
from stepwell.model import serial
from stepwell.model.errors import StepwellError
from stepwell.model.records import Failure
from stepwell.model.version import __version__
from stepwell.reuse.tasks import PYTHON, Task
from stepwell.scheduler.messages import BatchEnded, BatchStarted, Submit
from stepwell.worker.filing import Filed
from stepwell.worker.messages import TaskReport
from stepwell.worker.resources import resource_variables

# Without a single task ending in between.
MOST_PREEMPTIONS = 25
_CONFIRM_SECONDS = 40
_UNREACHABLE_SECONDS = 300
_SLOWEST_POLL_SECONDS = 15
_NEWS_SECONDS = 0.25
_PENDING_NOTICE_SECONDS = 10


@dataclass
class _Job:
    submit: Submit
    tasks: dict[int, Task]  # those that haven't ended, in order
    ticket: Ticket
    number: int
    mailbox: Mailbox
    born: float = field(default_factory=time.monotonic)
    news_read: int = 0
    started: bool = False
    terminated: bool = False
    waits_for: str = ""
    deadline: float | None = None  # once it is cancelled

    @property
    def handle(self) -> str:
        return self.ticket.handles[self.number]


class Follower:
    """Its methods hand work to its thread, which alone talks to the backend."""

    def __init__(self, session: Session, site: Site, post: Callable[[n.News], None]) -> None:
        assert site.backend
        self._backend: Backend[Any] = site.backend
        self._session, self._site, self._post = session, site, post
        self._volume = session.store.volume
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[int, _Job] = {}
        self._aborted: set[int] = set()
        self._ended: set[str] = set()  # handles whose arrays have jobs left
        self._preemptions: Counter[tuple[str, int]] = Counter()
        self._next_poll = self._last_change = self._last_answer = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="stepwell-jobs", daemon=True)
        self._thread.start()

    def submit(self, batches: Sequence[tuple[Submit, list[Task]]]) -> None:
        """Batches of one step, which become one array."""
        self._requests.put(lambda: self._submit(batches))

    def attach(self, submit: Submit, tasks: list[Task], ticket: Ticket, number: int) -> None:
        self._requests.put(lambda: self._follow(submit, tasks, ticket, number))

    def abort(self, batch: int) -> None:
        """The second time, nothing is waited for."""
        self._aborted.add(batch)
        self._requests.put(lambda: self._abort(batch))

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join()

    def _run(self) -> None:
        closing = False
        try:
            while self._jobs or not closing:
                pause = min(_NEWS_SECONDS, self._backend.poll_seconds) if self._jobs else None
                with suppress(Empty):
                    request = self._requests.get(timeout=pause)
                    closing = closing or request is None
                    if request:
                        request()
                    if not self._requests.empty():
                        continue
                self._look()
        except BaseException as error:
            self._post(n.Crashed(error))

    def _submit(self, batches: Sequence[tuple[Submit, list[Task]]]) -> None:
        first, site, run_id = batches[0][0], self._site, self._session.run_id
        slug = re.sub("[^a-z0-9]+", "-", first.node.lower())[:18].strip("-") or "step"
        name = f"sw-{slug}-{run_id[:6]}-{os.urandom(4).hex()}"
        mailbox = Mailbox(self._volume, run_id, name)
        keys = [{t.index: (t.key, s.attempts[t.index]) for t in tasks} for s, tasks in batches]
        ticket = Ticket(name, site.name, first.node, keys)
        try:
            if first.batch not in self._aborted:
                attempts = {
                    i: count for submit, _ in batches for i, count in submit.attempts.items()
                }
                work = Packager(self._session, site).package([t for _, t in batches], attempts)
                mailbox.put_work(*work)
                mailbox.put_ticket(ticket)
                ticket.handles = self._backend.submit(self._request(ticket, first))
        except StepwellError as error:
            message = f"it can't be submitted to '{site.name}': {error.message}"
            self._post(n.Refused(first.node, Failure("input", message, hint=error.hint)))
        with suppress(StepwellError):  # `find` gives the handles to whoever needs them
            mailbox.put_ticket(ticket) if ticket.handles else mailbox.remove()
        for number, (submit, tasks) in enumerate(batches):
            if ticket.handles:
                self._follow(submit, tasks, ticket, number)
            else:
                self._post(BatchEnded(submit.batch))

    def _request(self, ticket: Ticket, first: Submit) -> JobRequest:
        target = self._site.target
        chosen = {**(os.environ if self._backend.inherits_env else {}), **target.env}
        threads = first.grant.threads or (-int(-target.cpus // 1) if target.cpus else None)
        work = [self._volume.url(), self._session.run_id, ticket.name]
        return JobRequest(
            ticket.name,
            ["-P", "-m", "stepwell.job", __version__, PYTHON, *work],
            len(ticket.batches),
            {**target.env, **resource_variables(threads, first.grant.gpus, chosen)},
            self._site.image,
            first.node,
        )

    def _follow(self, submit: Submit, tasks: list[Task], ticket: Ticket, number: int) -> None:
        mailbox = Mailbox(self._volume, self._session.run_id, ticket.name)
        self._jobs[submit.batch] = _Job(
            submit, {t.index: t for t in tasks}, ticket, number, mailbox
        )
        self._next_poll = self._last_change = self._last_answer = time.monotonic()

    def _abort(self, batch: int) -> None:
        if (job := self._jobs.get(batch)) and job.deadline is not None:
            job.deadline = 0
            return
        doomed = [j for b, j in self._jobs.items() if b in self._aborted and j.deadline is None]
        for job in doomed:
            job.deadline = time.monotonic() + self._site.target.grace + _CONFIRM_SECONDS
        self._next_poll = self._last_change = time.monotonic()
        with suppress(StepwellError):  # jobs that go on are then listed as survivors
            self._backend.cancel([job.handle for job in doomed]) if doomed else None

    def _look(self) -> None:
        now, jobs = time.monotonic(), list(self._jobs.values())
        try:
            # The states come first, so that all the news of a job that has ended is read.
            states = (
                self._backend.poll([j.handle for j in jobs])
                if jobs and now >= self._next_poll
                else []
            )
            self._read_news(jobs)
        except StepwellError as error:
            self._next_poll = now + self._backend.poll_seconds
            if now - self._last_answer > _UNREACHABLE_SECONDS:
                self._give_up(jobs, Failure("crash", error.message, hint=error.hint))
        else:
            if states:
                idle = min((now - self._last_change) / 10, _SLOWEST_POLL_SECONDS)
                self._last_answer = now
                self._next_poll = now + max(self._backend.poll_seconds, idle)
                self._take_states(jobs, states)
        self._give_up(
            [j for j in self._jobs.values() if j.deadline is not None and now > j.deadline]
        )

    def _read_news(self, jobs: list[_Job]) -> None:
        while jobs:
            found = self._volume.get_many([j.mailbox.news_key(j.number, j.news_read) for j in jobs])
            arrived = [(job, data) for job, data in zip(jobs, found, strict=True) if data]
            for job, data in arrived:
                self._take_news(job, serial.loads_or_none(data, News) or News())
                job.news_read += 1
            jobs = [job for job, _ in arrived]

    def _take_news(self, job: _Job, news: News) -> None:
        filed = [self._filed(job.tasks[d.index], d) for d in news.done if d.index in job.tasks]
        job.terminated = job.terminated or news.terminated
        if news.started:
            job.started = True
            self._site.learn(news.started)
            self._post(BatchStarted(job.submit.batch, time.monotonic()))
        for index, text in news.output:
            if index in job.tasks:
                self._post(n.Printed(job.tasks[index], text))
        self._report(job, filed)
        if not job.tasks or news.terminated:
            self._last_change = time.monotonic()
            self._next_poll = min(self._next_poll, self._last_change + self._backend.poll_seconds)

    def _filed(self, task: Task, done: Done) -> Filed:
        report = TaskReport(done.index, done.outcome, done.seconds, failure=done.failure)
        report.metrics = done.metrics
        stored = done.result.log if done.result else done.log
        log = self._session.store.values.read_bytes(stored) if stored else b""
        return Filed(
            task,
            report,
            log,
            done.result,
            done.notes,
            done.keys,
            reasons=done.reasons,
            reused=done.reused,
        )

    def _report(self, job: _Job, filed: list[Filed]) -> None:
        for each in filed:
            del job.tasks[each.task.index]
        if filed:
            self._post(n.TasksFiled(job.submit, filed))

    def _take_states(self, jobs: list[_Job], states: list[JobState]) -> None:
        ended = []
        for job, state in zip(jobs, states, strict=True):
            waited = time.monotonic() - job.born > _PENDING_NOTICE_SECONDS
            if state.phase == "ended":
                ended.append(job)
                if job.tasks and job.deadline is None:
                    self._explain_end(job, state)
            elif state.phase == "pending" and waited and state.message != job.waits_for:
                job.waits_for = state.message
                self._post(n.Notice(f"{job.submit.node}: its job waits: {state.message}"))
        for job in ended:
            self._drop(job, tidy=True)

    def _explain_end(self, job: _Job, state: JobState) -> None:
        node, task = job.submit.node, next(iter(job.tasks.values()))
        failure = job_failure(state, self._site.name, job.handle, job.terminated)
        if was_preempted(state, job.terminated):
            self._preemptions[node, task.index] += 1
            if self._preemptions[node, task.index] <= MOST_PREEMPTIONS:
                self._post(n.Notice(f"{node}: its job was pre-empted, and is submitted again"))
                return
        if job.started or state.cause in ("memory", "timeout"):
            report = TaskReport(task.index, "failed", time.monotonic() - job.born, failure=failure)
            self._report(job, [Filed(task, report, b"")])
        else:
            # Nothing of the step has run, so another attempt or item would fare no better.
            self._post(n.Refused(node, failure))

    def _give_up(self, jobs: list[_Job], failure: Failure | None = None) -> None:
        for job in jobs:
            self._post(n.Survivor(f"{job.handle} on '{self._site.name}'"))
            if failure:
                self._post(n.Refused(job.submit.node, failure))
            self._drop(job, tidy=False)

    def _drop(self, job: _Job, tidy: bool) -> None:
        del self._jobs[job.submit.batch]
        self._last_change = time.monotonic()
        if tidy:
            self._ended.add(job.handle)
            if self._ended.issuperset(job.ticket.handles):
                self._ended.difference_update(job.ticket.handles)
                with suppress(StepwellError):
                    job.mailbox.remove()
                    self._backend.release(job.ticket.handles)
        self._post(BatchEnded(job.submit.batch))
