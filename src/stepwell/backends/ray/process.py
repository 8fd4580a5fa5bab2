"""A job's process on a Ray node."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

_LOG_BYTES = 8192
_BEAT_SECONDS = 0.5

# It ends the job when its input closes. That also happens when Ray kills the worker outright.
_WATCHDOG = """
read _
kill -TERM "$1"
left=$2
while [ "$left" -gt 0 ] && kill -0 "$1"; do sleep 1; left=$((left - 1)); done
kill -KILL "-$1"
rm -rf "$3"
"""


def run_process(
    command: Sequence[str], env: Mapping[str, str], grace: int, must_stop: Callable[[], bool]
) -> tuple[int, str]:
    """Its exit code and the end of its output."""
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as log,
    ):
        try:
            job = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return 127, f"{command[0]} can't be started on {os.uname().nodename}: {error}"
        code = _watch(job, grace, folder, must_stop)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return 128 - code if code < 0 else code, log.read().decode(errors="replace")


def _watch(
    job: "subprocess.Popen[bytes]", grace: int, folder: str, must_stop: Callable[[], bool]
) -> int:
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "stepwell-watchdog", str(job.pid), str(grace), folder],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        assert watchdog.stdin
        while job.returncode is None:
            try:
                job.wait(_BEAT_SECONDS)
            except subprocess.TimeoutExpired:
                if must_stop():
                    watchdog.stdin.close()
        for group in (watchdog.pid, job.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
    return job.returncode
