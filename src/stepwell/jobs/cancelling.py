"""Asking an engine to cancel jobs, and asking again if that fails."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwell.backends.protocol import Backend
from stepwell.model.errors import StepwellError

# The pause doubles from the backend's time between polls, up to a limit.
MOST_TRIES = 5
_LONGEST_PAUSE_SECONDS = 8


class _Request(NamedTuple):
    due: float
    handles: Sequence[str]
    tries: int


class Canceller:
    """It never waits or raises. Its owner polls, and lists the jobs that go on as survivors."""

    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        self._failed: list[_Request] = []

    @property
    def has_work(self) -> bool:
        return bool(self._failed)

    def cancel(self, handles: Sequence[str]) -> bool:
        """Whether it worked at once."""
        return self._try(handles, 1)

    def repeat(self) -> list[str]:
        """Those whose pause is over. Gives the handles for which it has now worked."""
        now = time.monotonic()
        due = [each for each in self._failed if each.due <= now]
        self._failed = [each for each in self._failed if each.due > now]
        taken = [each for each in due if self._try(each.handles, each.tries + 1)]
        return [handle for each in taken for handle in each.handles]

    def _try(self, handles: Sequence[str], tries: int) -> bool:
        try:
            self._backend.cancel(handles)
        except StepwellError:
            if tries < MOST_TRIES:
                pause = min(self._backend.poll_seconds * 2 ** (tries - 1), _LONGEST_PAUSE_SECONDS)
                self._failed.append(_Request(time.monotonic() + pause, handles, tries))
            return False
        return True
