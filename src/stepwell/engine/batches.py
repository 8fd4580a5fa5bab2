"""The batches that are running, each followed by its own thread."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwell.reuse.tasks import Task
from stepwell.scheduler.messages import BatchEnded, Submit
from stepwell.worker.filing import Filed
from stepwell.worker.host import Host, Services, Starter


class Printed(NamedTuple):
    task: Task
    text: bytes


class Debugging(NamedTuple):
    pass


class TasksFiled(NamedTuple):
    submit: Submit
    filed: Sequence[Filed]


class Crashed(NamedTuple):
    """A fault of our own, which the driver raises in its thread."""

    error: BaseException


News = Printed | Debugging | TasksFiled | BatchEnded | Crashed


class _Listener:
    def __init__(self, submit: Submit, post: Callable[[News], None]) -> None:
        self._submit = submit
        self._post = post

    def output(self, task: Task, text: bytes) -> None:
        self._post(Printed(task, text))

    def debugging(self) -> None:
        self._post(Debugging())

    def filed(self, filed: Sequence[Filed]) -> None:
        self._post(TasksFiled(self._submit, filed))


class Batches:
    def __init__(self, services: Services, start: Starter, post: Callable[[News], None]) -> None:
        self._services = services
        self._start = start
        self._post = post
        self._running: dict[int, tuple[Host, threading.Thread]] = {}

    def submit(self, submit: Submit, tasks: Sequence[Task]) -> None:
        host = Host(self._services, tasks, submit.attempts, _Listener(submit, self._post))

        def follow() -> None:
            try:
                host.run(self._start)
            except BaseException as error:
                self._post(Crashed(error))
            self._post(BatchEnded(submit.batch))

        thread = threading.Thread(target=follow, name="stepwell-batch", daemon=True)
        self._running[submit.batch] = host, thread
        thread.start()

    def abort(self, batch: int) -> None:
        self._running[batch][0].abort()

    def ended(self, batch: int) -> None:
        self._running.pop(batch)[1].join()

    def close(self) -> None:
        for batch in self._running:
            self.abort(batch)
        for batch in list(self._running):
            self.ended(batch)
