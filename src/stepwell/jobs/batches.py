"""The batches that are running: in forks here, or as jobs that a thread for each target follows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from stepwell.backends.local.backend import LocalBackend
from stepwell.jobs import events as n
from stepwell.jobs.targets import ComputeTarget
from stepwell.model.errors import StepwellError
from stepwell.reuse.tasks import Task
from stepwell.runner.session import Session
from stepwell.scheduler.messages import Submit

if TYPE_CHECKING:
    from stepwell.jobs.forks import Forks
    from stepwell.jobs.mailbox import Ticket
    from stepwell.jobs.monitor import JobMonitor
    from stepwell.jobs.orphans import Orphans


class Batches:
    def __init__(
        self, session: Session, backend: LocalBackend, post: Callable[[n.News], None]
    ) -> None:
        self._session = session
        self._backend = backend
        self._post = post
        self._forks: Forks | None = None  # a run that reuses everything never loads them
        self._followers: dict[ComputeTarget, JobMonitor] = {}
        self._jobs: dict[int, JobMonitor] = {}
        self._claims: dict[tuple[str, int], tuple[Ticket, int]] = {}  # by step and first task
        self._orphans: Orphans | None = None
        if session.resumed:
            from stepwell.jobs import orphans

            self._orphans = orphans.Orphans(session.store.volume, session.run_id, session.sites)

    def under_way(self, tasks: Sequence[Task]) -> list[list[int]]:
        """Those of a step's tasks that jobs of an earlier driver have, job by job."""
        if not tasks or not self._orphans:
            return []
        node = tasks[0].call.node
        site = self._session.sites.for_step(self._session.target(node), tasks[0].call.function)
        claims = self._orphans.claim(tasks, site.name)
        if superseded := self._orphans.superseded(node.id, site.name):
            self._follower(site).dismiss(superseded)
        for ticket, number, share in claims:
            self._claims[node.id, share[0].index] = ticket, number
        return [[task.index for task in share] for _, _, share in claims]

    def submit(self, submits: Sequence[Submit]) -> None:
        """Batches of one step."""
        session, node = self._session, submits[0].node
        tasks = session.outcomes[node].tasks
        site = session.site(tasks[0].call.node)
        batches = [(each, [tasks[index] for index in each.attempts]) for each in submits]
        if site is None or not site.runs_jobs(tasks[0].call.function):
            if self._forks is None:
                self._backend.warm_up()
                from stepwell.jobs import forks

                self._forks = forks.Forks(session, self._backend, self._post)
            for batch in batches:
                self._forks.start(*batch, site)
            return
        follower = self._follower(site)
        arrays: dict[object, list[tuple[Submit, list[Task]]]] = {}
        for submit, share in batches:
            self._jobs[submit.batch] = follower
            if claim := self._claims.pop((node, share[0].index), None):
                follower.attach((submit, share), *claim)
            else:
                arrays.setdefault(submit.grant, []).append((submit, share))
        for array in arrays.values():
            follower.submit(array)

    def abort(self, batch: int) -> None:
        if holder := self._jobs.get(batch) or self._forks:
            holder.abort(batch)

    def ended(self, batch: int) -> None:
        if holder := self._jobs.pop(batch, None) or self._forks:
            holder.forget(batch)

    def close(self) -> list[str]:
        """End all that still runs. Gives the jobs that may have survived."""
        for batch in self._jobs:
            self.abort(batch)
        if self._forks:
            self._forks.close()
        survivors = [job for follower in self._followers.values() for job in follower.close()]
        survivors += self._orphans.end_unclaimed() if self._orphans else []
        if (self._followers or self._orphans) and not survivors:
            from stepwell.jobs.mailbox import remove_all

            with suppress(StepwellError):
                remove_all(self._session.store.volume, self._session.run_id)
        return survivors

    def _follower(self, site: ComputeTarget) -> "JobMonitor":
        if site not in self._followers:
            from stepwell.jobs.monitor import JobMonitor

            self._followers[site] = JobMonitor(self._session, site, self._post)
        return self._followers[site]
