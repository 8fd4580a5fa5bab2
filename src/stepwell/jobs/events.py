"""What the threads that follow batches tell the driver."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from stepwell.model.attempts import Remains
from stepwell.model.records import Failure
from stepwell.reuse.tasks import Task
from stepwell.scheduler.messages import BatchEnded, BatchStarted, Submit

if TYPE_CHECKING:
    from stepwell.execute.monitor.results import TaskOutcome


class Printed(Struct, frozen=True):
    task: Task
    text: bytes


class Debugging(Struct, frozen=True):
    pass


class TasksFiled(Struct, frozen=True):
    submit: Submit
    filed: Sequence["TaskOutcome"]
    inherited: bool = False  # their job was started by an earlier driver


class Stopped(Struct, frozen=True):
    """A task that was told to end has left this."""

    task: Task
    remains: Remains


class Refused(Struct, frozen=True):
    """The target can't run the step at all."""

    node: str
    failure: Failure


class Notice(Struct, frozen=True):
    text: str


class Crashed(Struct, frozen=True):
    """A fault of our own, which the driver raises in its thread."""

    error: BaseException


News = (
    Printed
    | Debugging
    | TasksFiled
    | Stopped
    | Refused
    | Notice
    | Crashed
    | BatchStarted
    | BatchEnded
)
