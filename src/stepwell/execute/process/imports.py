"""Notes what a task imports, so that later tasks of its step can find that loaded."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from stepwell.observe.hooks.recorder import has_flag, recorder

_WORTH_SECONDS = 0.02


class ImportLog:
    """The import system tells this of each module, as it tells a `LoadWatch` in the driver."""

    def __init__(self) -> None:
        self.seconds = 0.0  # All imports have taken this long.
        self._slow: list[str] = []
        self._is_importing = False
        recorder.import_watch = self

    def take(self) -> list[str]:
        """Name the slow modules of known libraries that have been imported since the last call."""
        slow, self._slow = self._slow, []
        return slow

    def seeking(self, name: str, folders: object) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def loading(self, spec: Any) -> Iterator[None]:
        if self._is_importing or ("/" in str(spec.origin) and recorder.is_project(spec.origin)):
            yield
            return
        self._is_importing, began = True, time.perf_counter()
        try:
            yield
        finally:
            self._is_importing = False
            self.seconds += (seconds := time.perf_counter() - began)
        package = spec.name.partition(".")[0]
        if (
            seconds > _WORTH_SECONDS
            and spec.name in sys.modules
            and has_flag(package, "only_stamps")
        ):
            self._slow.append(spec.name)
