"""Reading what `squeue` and `sacct` print, and saying it in the protocol's terms."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stepwell.backends.protocol import Cause, JobState

SQUEUE_FORMAT = "JobArrayID:0|,Name:0|,State:0|,exit_code:0|,Reason:0"
SACCT_FORMAT = "JobID,JobName,State,ExitCode,Reason"

ENDINGS: dict[str, Cause] = {
    "COMPLETED": "exit",
    "FAILED": "exit",
    "OUT_OF_MEMORY": "memory",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "preempted",
    "BOOT_FAIL": "preempted",
    "CANCELLED": "cancelled",
    "REVOKED": "lost",
}
_WAITING = re.compile(r"PENDING|CONFIGURING|REQUEUE.*|RESV_DEL_HOLD|SPECIAL_EXIT")
# Reasons that come from the request itself, so that no wait cures them.
_HOPELESS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit)|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin\w+|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?"
)
# What slurmstepd adds to a job's output. The first that is there counts.
_LAST_WORDS: dict[Cause, str] = {
    "memory": r"Detected \d+ oom.kill|Exceeded job memory limit|exceeded memory limit",
    "timeout": r"\*\*\* JOB .* DUE TO TIME LIMIT",
    "preempted": r"\*\*\* JOB .* DUE TO (PREEMPTION|NODE FAILURE)",
}


class Row(NamedTuple):
    state: str
    code: int
    reason: str


def read_rows(text: str) -> dict[str, Row]:
    """By handle, as `name.12` or `name.12_0`."""
    rows: dict[str, Row] = {}
    for line in text.splitlines():
        # Other programs' jobs are listed too, and their names may hold anything.
        match = re.fullmatch(r"(\d\S*?)\|([\w-]+)\|([A-Z_]+)[^|]*\|(\d+(?::\d+)?)\|(.*)", line)
        if match:
            ids, name, state, status, reason = match.groups()
            row = Row(state, _exit_code(status), reason.strip().removeprefix("None"))
            rows.update((f"{name}.{job_id}", row) for job_id in _each_id(ids))
    return rows


def state_of(row: Row | None) -> JobState:
    if row is None:
        return JobState("ended", "lost", message="Slurm no longer knows the job")
    if cause := ENDINGS.get(row.state):
        message = f"{row.state} ({row.reason})" if row.reason else row.state
        code = row.code or int(row.state == "FAILED")
        return JobState("ended", cause, code, "" if row.state == "COMPLETED" else message)
    if not _WAITING.fullmatch(row.state):
        return JobState("running", message="" if row.state == "RUNNING" else row.state)
    if _HOPELESS.fullmatch(row.reason):
        message = f"it asks for what its partition, account or QOS never allows ({row.reason})"
        return JobState("ended", "unschedulable", message=message)
    return JobState("pending", message=row.reason or row.state)


def with_log(state: JobState, log: str) -> JobState:
    """The log knows why a job ended after Slurm forgot, and of memory kills without cgroups."""
    if state.cause in ("exit", "cancelled", "lost"):
        for cause, words in _LAST_WORDS.items():
            if match := re.search(rf"^.*(slurmstepd|error:).*({words}).*$", log, re.MULTILINE):
                return state._replace(cause=cause, message=match[0], log=log)
    return state._replace(log=log)


def _exit_code(status: str) -> int:
    """From sacct's `code:signal`, or squeue's raw wait status."""
    if ":" in status:
        code, signal = map(int, status.split(":"))
    else:
        code, signal = int(status) >> 8 & 0xFF, int(status) & 0x7F
    return 128 + signal if signal else code


def _each_id(ids: str) -> Iterator[str]:
    """sacct writes the jobs of an array that never started like `12_[0-3,7]`."""
    array, bracket, spans = ids.partition("[")
    if not bracket:
        yield ids
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans.partition("%")[0]):
        yield from (f"{array}{index}" for index in range(int(first), int(last or first) + 1))
