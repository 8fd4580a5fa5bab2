"""This is the one way to act on reuse decisions, for a run, a plan, a job and an exported task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from stepwell.model.debug import debug
from stepwell.model.records import Reason
from stepwell.model.tasks import TaskOutcome
from stepwell.reuse.decision import ReuseDecider
from stepwell.reuse.tasks import Task
from stepwell.reuse.written import Touched

_PAGE = 2000


class Lookup(NamedTuple):
    """This is one page of a step's tasks, parted into those that are reused and those that run."""

    hits: list[tuple[Task, TaskOutcome]]
    misses: list[tuple[Task, list[Reason]]]


def look_up(
    decider: ReuseDecider,
    tasks: Sequence[Task],
    *,
    restores: bool = True,
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Iterator[Lookup]:
    """Decide on the tasks of one step, and leave the project's files as each hit had left them.

    The pages bound the memory that a large map's results take. A job doesn't restore files, as its
    driver does that. `interruptible` is entered around the work that is safe to break off.
    """
    for start in range(0, len(tasks), _PAGE):
        page, found, touched = tasks[start : start + _PAGE], Lookup([], []), Touched()
        with interruptible():
            decisions = decider.decide(page)
        decider.keep_moved(list(zip(page, decisions, strict=True)))
        for task, decision in zip(page, decisions, strict=True):
            if decision.result and touched.bear_on(decision.result):
                name = task.call.node.id
                debug("%s[%d] is decided again, as a hit has changed its files", name, task.index)
                (decision,) = decider.decide([task])
            if decision.result is None:
                found.misses.append((task, decision.reasons))
                continue
            if restores:
                decider.apply(decision)
                touched.add(decision.restore)
            found.hits.append((task, TaskOutcome.of_reuse(task.index, decision.result)))
        yield found
