"""Failing a task that looked for something which stayed behind when the project was shipped."""

from msgspec.structs import replace

from stepwell.execute.messages import TaskReport
from stepwell.execute.monitor.inputs import InputFetcher
from stepwell.model.errors import UsageError
from stepwell.model.records import Failure
from stepwell.reuse.current import CurrentState


def fail_if_missed(report: TaskReport, present: CurrentState) -> None:
    """A task that has failed by itself keeps its error, and gains the likely cause."""
    if not (present.left_behind and report.observation):
        return
    found = present.surroundings.settle(report.observation)
    try:
        present.left_behind.check(found.reads, present.surroundings.state, found.cleared)
    except UsageError as error:
        _fail(report, error)


def fail_if_missed_neighbour(report: TaskReport, supply: InputFetcher) -> None:
    try:
        supply.check_neighbours(report.index)
    except UsageError as error:
        _fail(report, error)


def _fail(report: TaskReport, error: UsageError) -> None:
    own = report.failure or Failure("input", "")
    message = f"{error.message}: {own.message}" if own.message else error.message
    report.outcome, report.graph = "failed", None
    report.failure = replace(own, message=message, hint=error.hint)
