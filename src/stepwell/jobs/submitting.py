"""Handing batches to an engine, as one array of jobs."""

import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stepwell.backends.protocol import Backend, JobRequest
from stepwell.execute.resources import resource_variables
from stepwell.jobs.mailbox import LABELS_VARIABLE, Mailbox, Ticket
from stepwell.jobs.packaging import Packager
from stepwell.jobs.targets import ComputeTarget
from stepwell.model.errors import StepwellError, StorageError
from stepwell.model.secrecy import secret_values
from stepwell.model.version import __version__
from stepwell.reuse.tasks import PYTHON, Task
from stepwell.runner.session import Session
from stepwell.scheduler.messages import Submit

Batch = tuple[Submit, list[Task]]


class Submitter:
    def __init__(self, session: Session, site: ComputeTarget, backend: Backend[Any]) -> None:
        self._session, self._site, self._backend = session, site, backend

    def submit(self, batches: Sequence[Batch], *, one_by_one: bool) -> Ticket:
        """Batches of one step."""
        first, run_id = batches[0][0], self._session.run_id
        slug = re.sub("[^a-z0-9]+", "-", first.node.lower())[:18].strip("-") or "step"
        name = f"sw-{slug}-{run_id[:6]}-{os.urandom(4).hex()}"
        mailbox = Mailbox(self._session.store.volume, run_id, name)
        keys = [{t.index: (t.key, s.attempts[t.index]) for t in tasks} for s, tasks in batches]
        ticket = Ticket(name, self._site.name, first.node, keys)
        try:
            self._put_work(mailbox, batches, one_by_one)
            self._put_ticket(mailbox, ticket)
            ticket.handles = self._backend.submit(self._request(ticket, first))
        except StepwellError:
            with suppress(StepwellError):
                mailbox.remove()
            raise
        with suppress(StepwellError):  # `find` gives the handles to whoever needs them
            self._put_ticket(mailbox, ticket)
        return ticket

    def _put_work(self, mailbox: Mailbox, batches: Sequence[Batch], one_by_one: bool) -> None:
        attempts = {i: count for submit, _ in batches for i, count in submit.attempts.items()}
        packager = Packager(self._session, self._site)
        try:
            spec, tasks = packager.package([tasks for _, tasks in batches], attempts)
        except OSError as error:
            raise StorageError(
                f"can't read {error.filename}: {error.strerror}", "Run the pipeline again."
            ) from error
        spec.one_by_one, spec.granted = one_by_one, [*self._granted(batches[0][0])]
        mailbox.put_work(spec, tasks)

    def _put_ticket(self, mailbox: Mailbox, ticket: Ticket) -> None:
        if self._site.jobs_outlive_driver:
            mailbox.put_ticket(ticket)

    def _granted(self, submit: Submit) -> dict[str, str]:
        target = self._site.target
        chosen = {**(os.environ if self._backend.inherits_env else {}), **target.env}
        threads = submit.grant.threads or math.ceil(target.cpus or 0)
        return resource_variables(threads, submit.grant.gpus, chosen)

    def _request(self, ticket: Ticket, first: Submit) -> JobRequest:
        work = [self._session.store.volume.url(), self._session.run_id, ticket.name]
        return JobRequest(
            ticket.name,
            ["-P", "-m", "stepwell.job", __version__, PYTHON, *work],
            len(ticket.batches),
            {**self._site.target.env, **self._granted(first), **self._private_variables()},
            self._site.image,
            first.node,
        )

    def _private_variables(self) -> dict[str, str]:
        """What mustn't pass through the store, and the secrets in it, for the job to blank."""
        given, stored = self._session.traced.request.labels, self._session.labels
        labels = {key: text for key, text in given.items() if text != stored[key]}
        texts = [*self._site.target.env.values(), *labels.values()]
        secrets = sorted({each for each in secret_values() if any(each in text for text in texts)})
        variables = {f"STEPWELL_SECRET_{number}": each for number, each in enumerate(secrets)}
        return variables | ({LABELS_VARIABLE: json.dumps(labels)} if labels else {})
