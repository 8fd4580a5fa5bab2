"""Queues that a background thread empties into a file, as log listeners and event writers do."""

import sys
import threading
import time
import traceback
from collections import Counter
from queue import Queue
from typing import Any


def awaited() -> Counter["Queue[Any]"]:
    """Find the queues on which threads are waiting, each with the number of those threads."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    frames = (frame for stack in stacks for frame, _ in stack)
    return Counter(frame.f_locals["self"] for frame in frames if frame.f_code is Queue.get.__code__)


def drain(queue: Any, patience: float, threads: int = 1) -> None:
    """Wait until its threads have done all. They may be stuck, so an entry gets `patience`."""
    least, deadline = sys.maxsize, 0.0
    while isinstance(queue, Queue) and queue.unfinished_tasks and threading.active_count() > 1:
        size = queue.qsize()
        if not size and len(vars(queue.not_empty)["_waiters"]) >= threads:
            return
        if size < least:
            least, deadline = size, time.monotonic() + patience
        elif time.monotonic() > deadline:
            return
        time.sleep(0.001)
