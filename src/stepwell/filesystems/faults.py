"""What can go wrong with a request, and when to ask again."""

import os
import re
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import TypeVar

from stepwell.model.errors import StorageError

T = TypeVar("T")

FIRST_TIMEOUT = 4.0
FIRST_PAUSE = 0.1

_PASSING_STATUSES = (0, 408, 429, 500, 502, 503, 504)
_PASSING_CODES = (
    "RequestTimeout",
    "InternalError",
    "ConditionalRequestConflict",
    # An upload's parts are gone: a lost answer had committed them, or another writer won.
    "InvalidBlockList",
    "NoSuchUpload",
)


class NoBucketError(StorageError):
    """The server has no such bucket."""


class ChangedError(StorageError):
    """A remote file is no longer the version that was asked for."""

    @classmethod
    def of(cls, url: str) -> "ChangedError":
        return cls(
            f"{url} was changed or removed while the run was using it.",
            "Run again, once whatever writes it has finished.",
        )


class Fault(Exception):
    """A failed request, before it is put into words. `status` is 0 if no whole answer came."""

    def __init__(
        self,
        reason: str,
        status: int = 0,
        body: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        code = re.search(r'<Code>(\w+)</Code>|"error" *: *"(\w+)"', body)
        self.code = (code[1] or code[2]) if code else ""
        self.status = status
        self.body = body
        self.headers = headers or {}
        super().__init__(f"{reason}, {self.code}" if self.code else reason)

    @property
    def may_pass(self) -> bool:
        return self.status in _PASSING_STATUSES or self.code in _PASSING_CODES


class Retries:
    """Repeats requests to one server: briefly until it has answered once, then with patience.

    So a wrong endpoint is reported within seconds, and a hiccup in a long run costs nothing.
    """

    def __init__(self) -> None:
        self._answered = False

    def call(self, request: Callable[[float], T], slowness: int = 1) -> T:
        """Call `request(seconds of silence to bear)`, which doubles with each attempt."""
        started = time.monotonic()
        for attempt in count():
            try:
                result = request(FIRST_TIMEOUT * slowness * 2**attempt)
            except Fault as fault:
                self._answered |= fault.status != 0
                attempts, seconds = (8, 120) if self._answered else (6, 5)
                is_late = attempt > 0 and time.monotonic() - started > seconds * slowness
                if not fault.may_pass or attempt + 1 >= attempts or is_late:
                    raise
                jitter = 0.5 + os.urandom(1)[0] / 512  # leaves the user's seeded generator alone
                time.sleep(FIRST_PAUSE * 2**attempt * jitter)
            else:
                break
        self._answered = True
        return result
