"""The batches that are running: each fork has a thread, and so has each target with jobs."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING

from stepwell.engine.driving import news as n
from stepwell.engine.session.session import Session
from stepwell.engine.sites import Site
from stepwell.model.errors import StepwellError
from stepwell.reuse.tasks import Task
from stepwell.scheduler.messages import BatchEnded, Submit
from stepwell.worker.hosting.filing import Filed
from stepwell.worker.hosting.host import Host, Services
from stepwell.worker.hosting.lines import Starter
from stepwell.worker.hosting.standby import Standby
from stepwell.worker.messages import Setting
from stepwell.worker.resources import resource_variables

if TYPE_CHECKING:
    from stepwell.engine.jobs.follower import Follower
    from stepwell.engine.jobs.mailbox import Ticket
    from stepwell.engine.jobs.orphans import Orphans


class _Listener:
    def __init__(self, submit: Submit, post: Callable[[n.News], None]) -> None:
        self._submit = submit
        self._post = post

    def output(self, task: Task, text: bytes) -> None:
        self._post(n.Printed(task, text))

    def debugging(self) -> None:
        self._post(n.Debugging())

    def filed(self, filed: Sequence[Filed]) -> None:
        self._post(n.TasksFiled(self._submit, filed))


class Batches:
    def __init__(
        self, session: Session, services: Services, start: Starter, post: Callable[[n.News], None]
    ) -> None:
        self._session = session
        self._services = services
        self._start = start
        self._post = post
        self._forks: dict[int, Host] = {}
        self._threads: list[threading.Thread] = []
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._standby = Standby(node.callee for node in session.nodes if node.is_step)
        self._followers: dict[Site, Follower] = {}
        self._jobs: dict[int, Follower] = {}
        self._claims: dict[tuple[str, int], tuple[Ticket, int]] = {}  # by step and first task
        self._orphans: Orphans | None = None
        if session.resumed:
            from stepwell.engine.jobs import orphans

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
            for batch in batches:
                self._fork(*batch, site)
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
        if batch in self._forks:
            self._forks[batch].abort()
        elif batch in self._jobs:
            self._jobs[batch].abort(batch)

    def ended(self, batch: int) -> None:
        if follower := self._jobs.pop(batch, None):
            follower.forget(batch)
        else:
            del self._forks[batch]

    def close(self) -> list[str]:
        """End all that still runs. Gives the jobs that may have survived."""
        for batch in [*self._forks, *self._jobs]:
            self.abort(batch)
        for _ in self._threads:
            self._errands.put(None)
        for thread in self._threads:
            thread.join()
        self._standby.close()
        survivors = [job for follower in self._followers.values() for job in follower.close()]
        survivors += self._orphans.end_unclaimed() if self._orphans else []
        if (self._followers or self._orphans) and not survivors:
            from stepwell.engine.jobs.mailbox import remove_all

            with suppress(StepwellError):
                remove_all(self._session.store.volume, self._session.run_id)
        return survivors

    def _follower(self, site: Site) -> "Follower":
        if site not in self._followers:
            from stepwell.engine.jobs.follower import Follower

            self._followers[site] = Follower(self._session, site, self._post)
        return self._followers[site]

    def _fork(self, submit: Submit, tasks: list[Task], site: Site | None) -> None:
        setting = Setting(resource_variables(submit.grant.threads, submit.grant.gpus, os.environ))
        container = f"sw-{self._session.run_id}-{os.urandom(4).hex()}"
        backend = site.containers if site else None
        if site and backend:
            setting.variables |= site.target.env
            gpus = ",".join(submit.grant.gpus)
            setting.container = backend.for_command(
                container, site.image, [*setting.variables], gpus
            )
        listener = _Listener(submit, self._post)
        host = Host(self._services, tasks, submit.attempts, listener, setting)

        def follow() -> None:
            try:
                host.run(self._start, None if setting.container else self._standby)
                if backend:
                    with suppress(StepwellError):
                        backend.release([container])
            except BaseException as error:
                self._post(n.Crashed(error))
            self._post(BatchEnded(submit.batch))

        self._forks[submit.batch] = host
        self._errands.put(follow)
        if len(self._threads) < len(self._forks):
            thread = threading.Thread(target=self._serve, name="stepwell-batch", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while errand := self._errands.get():
            errand()
            del errand  # or its tasks would stay in memory while the thread is idle
