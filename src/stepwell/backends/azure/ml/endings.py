"""Why a job has failed or was cancelled, which only its run history tells."""

import re
import signal
from contextlib import suppress
from typing import Any

from stepwell.backends.azure.ml.workspace import SERVICE
from stepwell.backends.azure.sdk import ServiceError, translated
from stepwell.backends.protocol import LOG_BYTES, Cause, JobState
from stepwell.filesystems.transfers import RequestError
from stepwell.filesystems.web import read_body, send
from stepwell.model.errors import StorageError

_LOG = "user_logs/std_log.txt"
# The service has no codes for these, only words. They count if the command gave no status.
_SIGNS: dict[Cause, str] = {
    "preempted": r"pre-?empt",
    "memory": r"out of memory|OutOfMemory|\bOOM",
    "unschedulable": r"quota",
    "image": r"image|docker",
}


def explain(client: Any, name: str, is_cancelled: bool, time_limit: float | None) -> JobState:
    try:
        with translated(SERVICE):
            # The SDK's public ways to the details print them, or download all of a job's files.
            details = client.jobs._runs_operations.get_run_details(name)
    except ServiceError as error:
        unknown = JobState("ended", code=1, message=f"its details can't be read: {error.message}")
        return JobState("ended", "cancelled") if is_cancelled else unknown
    if is_cancelled:
        start, end = details.start_time_utc, details.end_time_utc
        is_late = time_limit and start and end and (end - start).total_seconds() >= time_limit
        return JobState("ended", "timeout" if is_late else "cancelled")
    said = details.error and details.error.error and details.error.error.message
    return read_error(said or "")._replace(log=_tail((details.log_files or {}).get(_LOG)))


def read_error(message: str) -> JobState:
    # The job's own last lines may follow, and may hold any word.
    own = " ".join(message.partition("Please check")[0].split())
    # Not any "status code": a registry's HTTP status is quoted as one.
    status = re.search(r"(?i)(?:exited with status |exit[ _])codes?:? \[?(\d+)", own)
    killer = re.search(r"signal with name (SIG[A-Z]+)", own)
    signs = (cause for cause, sign in _SIGNS.items() if re.search(sign, own, re.IGNORECASE))
    cause: Cause = next(signs, "exit")
    if cause != "memory" and (status or killer):
        code = int(status[1]) if status else 128 + getattr(signal, killer[1] if killer else "", 9)
        return JobState("ended", code=code)
    return JobState("ended", cause, 1, own)


def _tail(url: str | None) -> str:
    """The URL is signed. Blob Storage counts ranges only from a file's start."""
    with suppress(RequestError, StorageError):
        if url:
            with send(url, 15, method="HEAD") as head:
                start = max(int(head.headers.get("Content-Length", 0)) - LOG_BYTES, 0)
            text = read_body(send(url, 15, {"Range": f"bytes={start}-"}))
            return text.decode(errors="replace")
    return ""
