"""This module has moved: use `stepwell.jobs.router`."""

from typing import Any

from stepwell.execute.executor import Batch, TasksEnded, TaskStopped
from stepwell.execute.monitor.results import TaskOutcome
from stepwell.jobs.events import Stopped, TasksFiled
from stepwell.jobs.router import TargetRouter
from stepwell.jobs.targets import RunContext


class Batches:  # moved
    def __init__(self, s: Any, server: Any, post: Any) -> None:
        self._session, t = s, s.traced
        self._submits: dict[int, Any] = {}

        def translate(event: Any) -> None:
            if isinstance(event, TasksEnded):
                filed = [TaskOutcome(*each) for each in event.ended]
                event = TasksFiled(self._submits[event.batch], filed, event.inherited)
            post(Stopped(event.task, event.outcome) if isinstance(event, TaskStopped) else event)

        parts = t.program, t.project, s.kit.present, t.settings.observe, s.sites, s.site
        self._router = router = TargetRouter(
            RunContext(s.run_id, s.resumed, *parts), server, translate
        )
        self.under_way, self.abort, self.close = router.adopt, router.abort, router.close

    def submit(self, submits: Any) -> None:
        tasks, batches = self._session.outcomes[submits[0].node].tasks, []
        for submit in submits:
            self._submits[submit.batch] = submit
            for index, attempt in submit.attempts.items():
                tasks[index].attempt = attempt
            batches.append(Batch(submit.batch, [tasks[i] for i in submit.attempts], submit.grant))
        self._router.submit(batches)

    def ended(self, batch: int) -> None:
        del self._submits[batch]
