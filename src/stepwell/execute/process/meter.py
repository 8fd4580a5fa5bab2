"""Measures the processor time and the memory of a task, with the processes that it waited for."""

import resource
import sys

_BYTES = 1 if sys.platform == "darwin" else 1024  # This is the unit of `ru_maxrss`.


class Meter:
    """This follows a task process, and goes on in a copy of it, whose own count starts at zero."""

    def __init__(self) -> None:
        self._start = 0.0

    def begin(self) -> None:
        self._start = 0
        self._start = self.read()[0]

    def continue_in_copy(self, seconds: float) -> None:
        """The task had used this much before the fork."""
        self._start = -seconds

    def read(self) -> tuple[float, int]:
        """Give the task's seconds so far, and the most bytes that one of its processes held."""
        own = resource.getrusage(resource.RUSAGE_SELF)
        others = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = own.ru_utime + own.ru_stime + others.ru_utime + others.ru_stime
        return round(seconds - self._start, 6), max(own.ru_maxrss, others.ru_maxrss) * _BYTES
