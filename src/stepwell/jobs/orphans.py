"""Jobs whose driver has died: attached to on `resume`, and otherwise ended."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from stepwell.backends.protocol import CONFIRM_SECONDS
from stepwell.filesystems.volume import Volume
from stepwell.jobs.cancelling import Canceller
from stepwell.jobs.mailbox import Mailbox, Ticket, tickets
from stepwell.jobs.targets import ComputeTargets
from stepwell.model.errors import StepwellError
from stepwell.reuse.tasks import Task


class Orphans:
    def __init__(self, volume: Volume, run_id: str, sites: ComputeTargets) -> None:
        self._volume = volume
        self._run_id = run_id
        self._sites = sites
        self._tickets = tickets(volume, run_id)
        self._claimed: set[tuple[str, int]] = set()
        # Their results are in the store, and are judged like any other.
        self._ended = {t.name: Mailbox(volume, run_id, t.name).ended_tasks() for t in self._tickets}
        # Now, as a backend belongs to its follower's thread once the run is under way.
        for ticket in self._tickets:
            with suppress(StepwellError):
                self._handles(ticket)

    def claim(self, tasks: Sequence[Task], target: str) -> list[tuple[Ticket, int, list[Task]]]:
        """The jobs that are at work on these very tasks, each with its share of them."""
        wanted = {(task.index, task.key): task for task in tasks}
        claims = []
        for ticket in self._tickets:
            if not tasks or (ticket.node, ticket.target) != (tasks[0].call.node.id, target):
                continue
            for number in range(len(self._handles(ticket))):
                if (ticket.name, number) in self._claimed:
                    continue
                batch, ended = ticket.batches[number], self._ended[ticket.name]
                keys = [(index, key) for index, (key, _) in batch.items() if index not in ended]
                if share := [wanted.pop(key) for key in keys if key in wanted]:
                    self._claimed.add((ticket.name, number))
                    claims.append((ticket, number, share))
        return claims

    def superseded(self, node: str, target: str) -> list[str]:
        """The step's jobs on the target that `claim` had no use for."""
        return [
            handle
            for ticket in self._tickets
            if (ticket.node, ticket.target) == (node, target)
            for number, handle in enumerate(ticket.handles)
            if (ticket.name, number) not in self._claimed
        ]

    def end_unclaimed(self, read_news: Callable[[], None] = lambda: None) -> list[str]:
        """Cancel them and wait for the engine to confirm it. Gives those that may still run.

        `read_news` is called once they have ended, before their mailboxes are removed.
        """
        waiting: dict[str, list[str]] = {}
        survivors = []
        for ticket in self._tickets:
            try:
                handles = enumerate(self._handles(ticket))
                left = [each for n, each in handles if (ticket.name, n) not in self._claimed]
                if left:
                    waiting.setdefault(ticket.target, []).extend(left)
            except StepwellError as error:
                survivors.append(f"{ticket.name} on '{ticket.target}' ({error.message})")
        for target, handles_left in waiting.items():
            survivors += (f"{each} on '{target}'" for each in self._end(target, handles_left))
        read_news()
        for ticket in () if survivors else self._tickets:
            with suppress(StepwellError):
                self._sites.backend(ticket.target).release(ticket.handles)
                Mailbox(self._volume, self._run_id, ticket.name).remove()
        return survivors

    def _handles(self, ticket: Ticket) -> list[str]:
        ticket.handles = ticket.handles or self._sites.backend(ticket.target).find(ticket.name)
        return ticket.handles

    def _end(self, target: str, handles: list[str]) -> list[str]:
        with suppress(StepwellError):
            backend = self._sites.backend(target)
            canceller, patience = Canceller(backend), backend.target.grace + CONFIRM_SECONDS
            is_taken = canceller.cancel(handles)
            deadline = time.monotonic() + patience
            while handles and time.monotonic() < deadline and (is_taken or canceller.has_work):
                if canceller.repeat():
                    is_taken, deadline = True, time.monotonic() + patience
                with suppress(StepwellError):
                    states = zip(handles, backend.poll(handles), strict=True)
                    handles = [handle for handle, state in states if state.phase != "ended"]
                time.sleep(backend.poll_seconds if handles else 0)
        return handles
