"""How many tasks go into one batch, and how long a retry waits."""

import math

_BATCH_SECONDS = 0.5
_MAX_BATCH = 1000
_FIRST_DELAY = 0.25
_MAX_DELAY = 60.0


def retry_delay(failed_attempts: int) -> float:
    return min(_FIRST_DELAY * 2.0 ** min(failed_attempts - 1, 16), _MAX_DELAY)


class BatchSizer:
    """Starts with single tasks, and grows as their measured time allows."""

    def __init__(self) -> None:
        self._mean_seconds: float | None = None
        self._ceiling = 1

    def task_took(self, seconds: float) -> None:
        mean = self._mean_seconds
        self._mean_seconds = seconds if mean is None else 0.9 * mean + 0.1 * seconds

    def batch_ended(self, done: int, given: int) -> None:
        # A batch is cut short when a task leaves its process unfit to share.
        grown = max(self._ceiling, 16 * done) if done == given else 2 * done
        self._ceiling = min(max(grown, 1), _MAX_BATCH)

    def size(self, waiting: int, lanes: int) -> int:
        if self._mean_seconds is None:
            return 1
        fitting = int(_BATCH_SECONDS / max(self._mean_seconds, 1e-6))
        return max(1, min(fitting, self._ceiling, math.ceil(waiting / lanes)))
