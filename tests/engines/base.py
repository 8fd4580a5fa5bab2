"""This is what the shared backend tests need to know of a running engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

# The address at which engines' nodes, pods and containers reach this machine's servers.
NODE_ADDRESS = "10.200.0.1"


@dataclass
class Engine:
    name: str
    # A target as it stands in stepwell.yaml. Its jobs can import today's Stepwell.
    target: dict
    # Variables that the driver needs to reach the engine.
    env: dict
    # How many jobs it was ever given, counting each of an array.
    submitted: Callable[[], int]
    # How many jobs are pending or running.
    active: Callable[[], int]
    # Take the place of every running job away, as a spot machine's end would. None if it can't.
    preempt: Callable[[], None] | None = None
    # What drivers have left on it, if they are to leave nothing.
    leftovers: Callable[[], set] = set
    # Whether a job gets SIGTERM, and time to save, before it is killed.
    warns: bool = True
    # For each way of ending that it can show, the keys to add to the target: "memory" (a limit
    # between 200 and 400 MB), "timeout" (as short as it allows), "image" and "unschedulable".
    can: dict[str, dict] = field(default_factory=dict)
    # The keys that a target needs besides `nodes`, for a job on two nodes.
    together: dict = field(default_factory=dict)
