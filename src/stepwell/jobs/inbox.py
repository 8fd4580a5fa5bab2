"""The driver's side of a job's news."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stepwell.execute.messages import TaskReport
from stepwell.execute.monitor.remains import remains_of_job
from stepwell.execute.monitor.results import TaskOutcome
from stepwell.jobs import events as n
from stepwell.jobs.mailbox import Done, Mailbox, News, Ticket
from stepwell.jobs.targets import ComputeTarget
from stepwell.model import serial
from stepwell.model.errors import DamagedError
from stepwell.model.records import Failure
from stepwell.reuse.tasks import Task
from stepwell.scheduler.messages import BatchStarted, Submit
from stepwell.store.store import Store

_SLOWEST_SECONDS = 3


@dataclass
class Job:
    submit: Submit
    tasks: dict[int, Task]  # those that haven't ended, in order
    ticket: Ticket
    number: int
    mailbox: Mailbox
    one_by_one: bool = False
    inherited: bool = False  # from an earlier driver
    polled: bool = False
    born: float = field(default_factory=time.monotonic)
    last_heard: float = field(default_factory=time.monotonic)
    next_read: float = 0
    news_read: int = 0
    started: bool = False
    terminated: bool = False
    waits_for: str = ""
    deadline: float | None = None  # once it is cancelled

    @property
    def handle(self) -> str:
        return self.ticket.handles[self.number]


def filed_from(done: Done, task: Task, store: Store) -> TaskOutcome:
    report = TaskReport(
        done.index, done.outcome, done.seconds, done.watched_seconds, failure=done.failure
    )
    report.metrics, report.outputs = done.metrics, done.outputs
    stored = done.result.log if done.result else done.log
    try:
        log = store.values.read_bytes(stored) if stored else b""
    except DamagedError:
        log = b""  # reading it again wouldn't help, and the next lookup finds the damage
    filed = TaskOutcome(task, report, log, done.result, done.notes, done.keys)
    filed.reasons, filed.reused = done.reasons, done.reused
    return filed


class Inbox:
    def __init__(self, store: Store, site: ComputeTarget, post: Callable[[n.News], None]) -> None:
        self._store, self._site, self._post = store, site, post

    def read(self, jobs: Sequence[Job]) -> list[Job]:
        """Pass on all their news. Gives those that have just said that they are ending."""
        ending: list[Job] = []
        volume = self._store.volume
        while jobs:
            found = volume.get_many(
                [job.mailbox.news_key(job.number, job.news_read) for job in jobs]
            )
            now, heard = time.monotonic(), []
            for job, data in zip(jobs, found, strict=True):
                if data is None:
                    # Each look is a request, so a job that is quiet is looked at less often.
                    job.next_read = now + min((now - job.last_heard) / 20, _SLOWEST_SECONDS)
                    continue
                self._take(job, serial.loads_or_none(data, News) or News())
                job.news_read, job.last_heard = job.news_read + 1, now
                heard.append(job)
            ending += (job for job in heard if job.terminated or not job.tasks)
            jobs = heard
        return ending

    def fail_current(self, job: Job, failure: Failure) -> None:
        task = next(iter(job.tasks.values()))
        report = TaskReport(task.index, "failed", time.monotonic() - job.born, failure=failure)
        remains = remains_of_job(self._store, task)
        report.metrics, report.outputs = remains.metrics, remains.outputs
        self._report(job, [TaskOutcome(task, report, b"")])

    def _take(self, job: Job, news: News) -> None:
        """What may raise comes first, as the same news is then taken again."""
        filed = [
            filed_from(d, job.tasks[d.index], self._store)
            for d in news.done
            if d.index in job.tasks
        ]
        if news.started:
            self._site.learn(news.started)
            job.started = True
            self._post(BatchStarted(job.submit.batch, time.monotonic()))
        job.terminated = job.terminated or news.terminated
        for index, text in news.output:
            if index in job.tasks:
                self._post(n.Printed(job.tasks[index], text))
        for remains in news.stopped:
            if remains.index in job.tasks:
                self._post(n.Stopped(job.tasks[remains.index], remains))
        self._report(job, filed)

    def _report(self, job: Job, filed: list[TaskOutcome]) -> None:
        for each in filed:
            del job.tasks[each.task.index]
        if filed:
            self._post(n.TasksFiled(job.submit, filed, job.inherited))
