"""A gate stands between a driver and what its run shares with other runs, as in a sweep."""

from collections.abc import Callable

from stepwell.execute.executor import Executor, ExecutorEvent, TasksEnded
from stepwell.model.graph import Node
from stepwell.runner.walk import GraphWalk
from stepwell.scheduler.messages import Cancel

Tell = Callable[[ExecutorEvent | Cancel], None]  # This puts an event into the driver's queue.


class Gate:
    """This one is always open, as a run by itself needs. Only the driver's thread calls it."""

    def attach(self, walk: GraphWalk, executor: Executor, post: Tell) -> Executor:
        """Return the executor that the driver should use."""
        return executor

    def admits(self, node: Node, retry: Callable[[], None]) -> bool:
        """Tell whether a node may be prepared now. If not, `retry` is called when to ask again."""
        return True

    def prepared(self, node: Node) -> None:
        """The node has been looked up."""

    def sift(self, event: TasksEnded, take: Callable[[TasksEnded], None]) -> None:
        """Pass on the tasks that have ended, but for those that have to be started again."""
        take(event)

    def batch_ended(self, batch: int) -> None:
        """A batch no longer holds its part of the machine."""

    def leave(self, node: Node) -> None:
        """The node has no more to do."""
