"""Whichever task ends last ends the run, and speaks for the tasks that the platform left out."""

import time
from collections import Counter

from stepwell.integrations.exports.runtime.exchange import Ending, Exchange
from stepwell.integrations.exports.runtime.session import TaskSession
from stepwell.model.errors import StepwellError
from stepwell.model.graph import references
from stepwell.model.records import Failure, StepRecord, StepStatus
from stepwell.runner.recorder import StepRecorder
from stepwell.runner.running import keep_result
from stepwell.store.platform_runs import TaskJournal


class Bookkeeper:
    def __init__(self, session: TaskSession, journal: TaskJournal) -> None:
        self._session = session
        self._journal = journal
        self.exchange = Exchange(session.store.volume, journal)

    def catch_up(self) -> None:
        names = list(self._session.parts)
        found = zip(names, self.exchange.get(Ending, names), strict=True)
        self._session.endings = {name: ending for name, ending in found if ending}

    def steps(self) -> dict[str, StepRecord]:
        self._journal.flush()
        return {step.id: step for step in self._session.store.journals.steps(self._journal.run)}

    def close(self, ledger: StepRecorder, status: StepStatus) -> None:
        """End a node that no driver ends."""
        ledger.finish(status)
        if ledger.node.is_step:
            ledger.write_folder()
        if ledger.node.is_step or ledger.record.failure:
            self._journal.append(ledger.refresh())

    def give_up_on_the_rest(self) -> None:
        """The platform starts an exit step only when no other task will be heard of again."""
        session, steps = self._session, self.steps()
        had_failed = session.run_status() != "succeeded"
        for name, part in session.parts.items():
            if part.node.on_exit or session.statuses()[name] != "waiting":
                continue
            ledger = StepRecorder(session, part.node)
            ledger.record = steps.get(name, ledger.record)
            began = ledger.record.status != "waiting"
            if had_failed and not began:
                continue  # it shows as cancelled
            what = "ended before the step did" if began else "didn't start the step"
            hint = f"See its log on {session.order.platform}."
            ledger.record.failure = ledger.record.failure or Failure(
                "crash", f"its task {what}", hint=hint
            )
            self.close(ledger, "failed")
            session.endings[name] = Ending("failed")
            self.exchange.put(name, session.endings[name])

    def end_run_if_last(self) -> bool:
        """Each task writes before it reads, so of two that end together one sees both."""
        session, run = self._session, self._journal.run
        self.catch_up()
        statuses, steps = session.statuses(), self.steps()
        for name, status in statuses.items():
            # Back to waiting, if the platform has retried the task that failed.
            if name in steps and {status, steps[name].status} == {"waiting", "blocked"}:
                if status == "blocked":
                    self.close(StepRecorder(session, session.parts[name].node), status)
                else:
                    steps[name].status = status
                    self._journal.append(steps[name])
        exits = [name for name, part in session.parts.items() if part.node.on_exit]
        if any(statuses[name] == "waiting" for name in exits or statuses):
            return False
        run.status = session.run_status()
        if run.status == "succeeded":
            self._keep_result()
        run.finished = time.time()
        run.counts = dict(Counter(step.status for step in self.steps().values()))
        self._journal.end_run()
        return True

    def _keep_result(self) -> None:
        session, run = self._session, self._journal.run
        result = session.traced.graph.result
        try:
            for node in map(session.wiring.nodes.__getitem__, references(result)):
                if node.kind == "files":
                    session.make_listing(node)
            keep_result(session, run, session.portable(session.resolver.resolve(result)))
        except StepwellError as error:
            run.status, run.failure = "failed", Failure("storage", error.message, hint=error.hint)
