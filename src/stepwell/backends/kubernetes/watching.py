"""What is remembered from one look at the cluster to the next."""

import time
from collections import defaultdict
from collections.abc import Sequence

from stepwell.backends.kubernetes.cluster import Cluster, RefusedError
from stepwell.backends.kubernetes.shapes import Json
from stepwell.backends.kubernetes.states import Reading, Surroundings
from stepwell.backends.protocol import JobState

_ROUTINE = ("Scheduled", "Created", "Started", "Killing", "SuccessfulCreate", "Completed")
_EVENTS_SECONDS = 2
_NODES_SECONDS = 10


class Watcher:
    def __init__(self, cluster: Cluster, schedule_timeout: float) -> None:
        self.surroundings = Surroundings(self._events_of, self._all_nodes, schedule_timeout)
        self._cluster = cluster
        self._since: dict[str, tuple[str, float]] = {}
        self._events: dict[str, list[Json]] = defaultdict(list)
        self._nodes: list[Json] | None = None
        self._events_at = self._nodes_at = float("-inf")

    def settle(self, handle: str, reading: Reading) -> JobState:
        """The reading's state, once it has held for long enough."""
        state, now = reading.state, time.monotonic()
        if not reading.patience:
            self._since.pop(handle, None)
            return state
        if self._since.get(handle, ("",))[0] != state.cause:
            self._since[handle] = (state.cause, now)
        if now - self._since[handle][1] >= reading.patience:
            return state
        return (
            JobState("pending", message=state.message) if reading.is_stuck else JobState("running")
        )

    def _events_of(self, thing: Json) -> Sequence[Json]:
        if time.monotonic() - self._events_at > _EVENTS_SECONDS:
            selector = ",".join(f"reason!={reason}" for reason in _ROUTINE)
            self._events.clear()
            for event in sorted(self._if_allowed("events", selector) or (), key=_time_of):
                self._events[event["involvedObject"].get("uid")].append({"message": ""} | event)
            self._events_at = time.monotonic()
        return self._events[thing["metadata"]["uid"]]

    def _all_nodes(self) -> Sequence[Json] | None:
        if time.monotonic() - self._nodes_at > _NODES_SECONDS:
            self._nodes, self._nodes_at = self._if_allowed("nodes"), time.monotonic()
        return self._nodes

    def _if_allowed(self, kind: str, selector: str = "") -> list[Json] | None:
        try:
            return self._cluster.all(kind, fieldSelector=selector)
        except RefusedError:
            return None


def _time_of(event: Json) -> tuple[str, str]:
    """Times are whole seconds, so the order of writing decides among equals."""
    when = event.get("series", {}).get("lastObservedTime") or event.get("lastTimestamp")
    version = event["metadata"]["resourceVersion"]
    return (when or event.get("eventTime") or "")[:19], version.zfill(20)
