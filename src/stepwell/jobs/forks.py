"""The batches that run in forks on this machine. Each has a thread that hosts it."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from stepwell.backends.local.backend import LocalBackend
from stepwell.execute.messages import Setting
from stepwell.execute.monitor.batch import BatchMonitor, Services
from stepwell.execute.monitor.results import ResultRecorder, TaskOutcome
from stepwell.execute.monitor.specs import SpecWriter
from stepwell.execute.monitor.standby import IdleProcessPool
from stepwell.execute.resources import resource_variables
from stepwell.jobs import events as n
from stepwell.jobs.targets import ComputeTarget
from stepwell.model.attempts import Remains
from stepwell.model.errors import StepwellError
from stepwell.reuse.tasks import Task
from stepwell.runner.session import Session
from stepwell.scheduler.messages import BatchEnded, Submit


class _Listener:
    def __init__(self, submit: Submit, post: Callable[[n.News], None]) -> None:
        self._submit = submit
        self._post = post

    def output(self, task: Task, text: bytes) -> None:
        self._post(n.Printed(task, text))

    def debugging(self) -> None:
        self._post(n.Debugging())

    def filed(self, filed: Sequence[TaskOutcome]) -> None:
        self._post(n.TasksFiled(self._submit, filed))

    def stopped(self, task: Task, remains: Remains) -> None:
        self._post(n.Stopped(task, remains))


class Forks:
    def __init__(
        self, session: Session, backend: LocalBackend, post: Callable[[n.News], None]
    ) -> None:
        store, traced, kit = session.store, session.traced, session.kit
        specs = SpecWriter(
            store,
            traced.program,
            kit.book,
            observe=traced.settings.observe,
            forks=backend.forks,
            interactive=backend.is_interactive,
        )
        self._services = Services(specs, ResultRecorder(store, kit.present, kit.keys))
        self._run_id = session.run_id
        self._start = backend.start
        self._post = post
        self._hosts: dict[int, BatchMonitor] = {}
        self._threads: list[threading.Thread] = []
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._standby = IdleProcessPool()

    def start(self, submit: Submit, tasks: list[Task], site: ComputeTarget | None) -> None:
        setting = Setting(resource_variables(submit.grant.threads, submit.grant.gpus, os.environ))
        setting.grace = float(site.target.grace) if site else None
        container = f"sw-{self._run_id}-{os.urandom(4).hex()}"
        backend = site.containers if site else None
        if site and backend:
            setting.variables |= site.target.env
            gpus = ",".join(submit.grant.gpus)
            setting.container = backend.for_command(
                container, site.image, [*setting.variables], gpus
            )
        listener = _Listener(submit, self._post)
        host = BatchMonitor(self._services, tasks, submit.attempts, listener, setting)

        def follow() -> None:
            try:
                host.run(self._start, None if setting.container else self._standby)
                if backend:
                    with suppress(StepwellError):
                        backend.release([container])
            except BaseException as error:
                self._post(n.Crashed(error))
            self._post(BatchEnded(submit.batch))

        self._hosts[submit.batch] = host
        self._errands.put(follow)
        if len(self._threads) < len(self._hosts):
            thread = threading.Thread(target=self._serve, name="stepwell-batch", daemon=True)
            thread.start()
            self._threads.append(thread)

    def abort(self, batch: int) -> None:
        if host := self._hosts.get(batch):
            host.abort()

    def forget(self, batch: int) -> None:
        del self._hosts[batch]

    def close(self) -> None:
        """Returns once every batch has ended."""
        for host in self._hosts.values():
            host.abort()
        for _ in self._threads:
            self._errands.put(None)
        for thread in self._threads:
            thread.join()
        self._standby.close()

    def _serve(self) -> None:
        while errand := self._errands.get():
            errand()
            del errand  # or its tasks would stay in memory while the thread is idle
