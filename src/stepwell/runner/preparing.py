"""From a node whose inputs are there to the tasks that have to run."""

from stepwell.jobs.batches import Batches
from stepwell.reuse import written
from stepwell.reuse.tasks import Task
from stepwell.runner.interrupts import Interrupts
from stepwell.runner.outcomes import Outcomes
from stepwell.runner.recorder import StepRecorder
from stepwell.runner.session import Session
from stepwell.scheduler.messages import Prepared

_LOOKUP_PAGE = 2000


def prepare(
    session: Session, ledger: StepRecorder, batches: Batches, interrupts: Interrupts
) -> Prepared:
    node = ledger.node
    with interrupts.breakable():
        if session.settle_wiring(node):
            return Prepared(node.id, [])
        outcomes = session.tasks(node)
    tasks = outcomes.tasks
    ledger.begin(outcomes)
    to_run = reuse(session, ledger, outcomes, interrupts) if node.is_step else tasks
    site = session.site(node)
    as_jobs = bool(site and to_run and site.runs_jobs(to_run[0].call.function))
    if as_jobs:
        from stepwell.jobs.screening import SecretCheck

        SecretCheck().check_literals(node, session.traced.literals)
    shared = to_run[0].call.fixed.values() if to_run else ()
    for value in (*shared, *(task.item for task in to_run if task.item)):
        session.store.values.adopt(value, session.traced.literals)
    skipped = node.kind == "step" and not to_run and outcomes.view() is None
    indexes = [task.index for task in to_run]
    under_way = batches.under_way(to_run) if as_jobs else []
    return Prepared(node.id, indexes, len(tasks), skipped, as_jobs, under_way)


def reuse(
    session: Session, ledger: StepRecorder, outcomes: Outcomes, interrupts: Interrupts
) -> list[Task]:
    """Take the results that hold, a page at a time to bound memory. Gives the other tasks."""
    to_run: list[Task] = []
    share = session.share(outcomes.tasks)
    for start in range(0, len(share), _LOOKUP_PAGE):
        tasks = share[start : start + _LOOKUP_PAGE]
        with interrupts.breakable():
            decided = list(zip(tasks, session.judge.decide(tasks), strict=True))
        touched = written.Touched()
        for position, (task, decision) in enumerate(decided):
            if decision.result and touched.bear_on(decision.result):
                (decision,) = session.judge.decide([task])
                decided[position] = task, decision
            outcomes.add_reasons(decision.reasons)
            written.restore(decision.restore, session.root, session.store)
            touched.add(decision.restore)
            if decision.result:
                session.kit.present.surroundings.note_left(decision.result.written)
        ledger.add_reused([(task, each.result) for task, each in decided if each.result])
        to_run += (task for task, decision in decided if not decision.result)
    return to_run
