"""Tasks of one run that were filed with the same file at the same time.

`claims` goes by what the observers saw. The fallback learns of native writes only while filing.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from stepwell.model.records import Result


class Writers:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._filed: dict[str, list[tuple[float, Sequence[str]]]] = defaultdict(list)
        self._lock = threading.Lock()

    def clashes(self, result: Result, keys: Sequence[str], began: float) -> dict[str, list[str]]:
        """For a task that has just been filed: by file, the keys of all whose copy is in doubt."""
        found = {}
        with self._lock:
            for file in (file for file in result.written if file.digest and not file.appended):
                earlier = self._filed[file.path]
                rivals = list(takewhile(lambda each: each[0] >= began, reversed(earlier)))
                if rivals:
                    found[file.path] = [*keys, *(key for _, theirs in rivals for key in theirs)]
                earlier.append((time.time(), keys))
        return found
