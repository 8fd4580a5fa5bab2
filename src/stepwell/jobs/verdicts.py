"""What it means when a job ends with tasks left over."""

import os
import re
import signal

from stepwell.backends.protocol import JobState
from stepwell.model.records import Failure, FailureKind

_TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_LOG_LINES = 15
_CAUSES: dict[str, tuple[FailureKind, str, str]] = {
    "memory": ("memory", "ran out of memory, and was killed", "Raise the target's `memory`."),
    "timeout": ("timeout", "timed out: it reached the engine's time limit", "Raise that limit."),
    "image": ("image", "can't pull or start its image", "Check `image`, and the registry login."),
    "unschedulable": (
        "unschedulable",
        "can't be scheduled",
        "Ask for less, or add a node that fits the request.",
    ),
    "cancelled": ("crash", "was cancelled on the engine, not by this run", ""),
    "preempted": ("preempted", "was pre-empted again and again", "Use machines that last."),
    "lost": ("crash", "was lost again and again: the engine no longer knows it", ""),
}


def was_preempted(state: JobState, terminated: bool) -> bool:
    """Whether its place was taken away, which is nobody's failure."""
    if state.cause == "exit":
        return terminated or state.code == _TERMINATED
    return state.cause in ("preempted", "lost")


def job_failure(state: JobState, target: str, handle: str, terminated: bool) -> Failure:
    cause = (
        "preempted" if state.cause == "exit" and was_preempted(state, terminated) else state.cause
    )
    if cause in _CAUSES:
        kind, what, hint = _CAUSES[cause]
    else:
        killed = " (SIGKILL, which is often for memory)" if state.code == _KILLED else ""
        kind = "damaged" if state.code == os.EX_DATAERR else "crash"
        what, hint = f"ended with status {state.code}{killed}", ""
        if "No module named" in state.log and "stepwell" in state.log:
            hint = "Install Stepwell where the target runs, in the same version as here."
    said = f": {state.message}" if state.message else ""
    tail = "\n".join(state.log.splitlines()[-_LOG_LINES:])
    if state.cause == "exit" and not said:
        found = re.search(r"(?m)^error: (.*)\n?(.*)", tail)
        said, hint = (f": {found[1]}", hint or found[2]) if found else ("", hint)
    message = f"its job {handle} on '{target}' {what}{said}"
    return Failure(kind, message, hint=state.hint or hint, log_tail=tail)
