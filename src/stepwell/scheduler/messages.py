"""What the scheduler is told, and what it asks for."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from stepwell.model.options import Options
from stepwell.model.records import RunStatus, StepStatus
from stepwell.scheduler.capacity import Demand, Grant

Outcome = Literal["done", "reused", "skipped", "failed"]


class Work(NamedTuple):
    """A node, as far as scheduling goes."""

    id: str
    needs: Sequence[str] = ()
    options: Options = Options()
    target: str = ""
    is_map: bool = False
    on_exit: bool = False
    demand: Demand | None = Demand()  # None if it runs on another machine


class Added(NamedTuple):
    works: Sequence[Work]


class Prepared(NamedTuple):
    """The node's tasks were looked up, and those in `to_run` have no result."""

    node: str
    to_run: Sequence[int]
    total: int = 1
    skipped: bool = False  # its one task is a reused Skip
    as_jobs: bool = False  # its batches take long to start
    under_way: Sequence[Sequence[int]] = ()  # batches of `to_run` that an earlier driver began


class Broke(NamedTuple):
    """The node failed outside its tasks, on a missing input for example."""

    node: str


class Expanded(NamedTuple):
    """A dynamic pipeline's task gave these nodes. Its result is made from those in `needs`."""

    node: str
    works: Sequence[Work]
    needs: Sequence[str]


class TaskEnded(NamedTuple):
    batch: int
    task: int
    outcome: Outcome
    seconds: float
    now: float


class BatchStarted(NamedTuple):
    """A job has left its engine's queue."""

    batch: int
    now: float


class BatchEnded(NamedTuple):
    """Its tasks that haven't ended were never started."""

    batch: int


class Tick(NamedTuple):
    now: float


class Cancel(NamedTuple):
    """Once spares the exit steps, and twice doesn't."""


Event = Added | Prepared | Broke | Expanded | TaskEnded | BatchStarted | BatchEnded | Tick | Cancel


class Prepare(NamedTuple):
    node: str


class Submit(NamedTuple):
    batch: int
    node: str
    attempts: dict[int, int]  # by task, in order
    grant: Grant = Grant()


class Abort(NamedTuple):
    batch: int


class Retrying(NamedTuple):
    node: str
    task: int
    attempt: int
    delay: float


class Finish(NamedTuple):
    node: str
    status: StepStatus


class Settle(NamedTuple):
    """All but the exit steps have ended."""

    status: RunStatus


class Stop(NamedTuple):
    status: RunStatus


Command = Prepare | Submit | Abort | Retrying | Finish | Settle | Stop
