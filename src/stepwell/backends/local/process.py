"""The backend of a local target whose steps can't be forks: each job is a fresh interpreter."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from stepwell.backends import apptainer
from stepwell.backends.common import log_tail, python_path
from stepwell.backends.local.target import LocalTarget
from stepwell.backends.protocol import (
    ADDRESS_VARIABLE,
    INDEX_VARIABLE,
    UPLOAD_SECONDS,
    Backend,
    Cause,
    JobRequest,
    JobState,
    Place,
)
from stepwell.execute import terminal
from stepwell.model.errors import StepwellError, UsageError

# This tells a job to end when its standard input does, which is when the driver has gone.
LEASH_VARIABLE = "STEPWELL_JOB_LEASH"


class ProcessBackend(Backend[LocalTarget]):
    """Runs each job as a child process. Like all local steps, its jobs end with the driver."""

    target_type = LocalTarget
    in_place = True
    poll_seconds = 0.02

    def __init__(self, target: LocalTarget, place: Place) -> None:
        super().__init__(target, place)
        self.inherits_env = not target.image  # An image's own variables come first.
        self._python = python_path(target.python, place.root)
        self._jobs: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        self._deadlines: dict[str, float] = {}

    def check(self) -> None:
        if self.target.image:
            apptainer.check(self.target.image, self.place.root)
        elif not self.installation():
            raise UsageError(
                f"there is no Python at {self._python}", "Correct the target's `python`."
            )

    def image(self) -> str:
        return apptainer.pinned(self.target.image, self.place) if self.target.image else ""

    def installation(self) -> str:
        """Return the Python's path, as a bare name means another one in another environment."""
        return shutil.which(self._python, path=self.target.env.get("PATH")) or ""

    def submit(self, request: JobRequest) -> list[str]:
        python = [self._python]
        if request.image:
            folders = apptainer.folders_of(self.place, has_project=True)
            python = apptainer.python_in(request.image, self.target, self.target.python, folders)
        for index in range(request.count):
            log = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                process = subprocess.Popen(
                    [*python, *request.arguments],
                    cwd=self.place.root,
                    env={
                        **os.environ,
                        **request.env,
                        INDEX_VARIABLE: str(index),
                        ADDRESS_VARIABLE: "127.0.0.1",
                        LEASH_VARIABLE: "1",
                    },
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                log.close()
                raise StepwellError(f"can't start {python[0]}: {error.strerror}") from error
            self._jobs[f"{request.name}/{index}"] = process, log
            terminal.groups.add(process.pid)
        return self.find(request.name)

    def find(self, name: str) -> list[str]:
        return [handle for handle in self._jobs if handle.startswith(f"{name}/")]

    def poll(self, handles: Sequence[str]) -> list[JobState]:
        return [self._state(handle) for handle in handles]

    def cancel(self, handles: Sequence[str]) -> None:
        for handle in handles:
            if handle in self._jobs:
                self._jobs[handle][0].send_signal(terminal.ending_signal())
                self._deadlines[handle] = time.monotonic() + self.target.grace + UPLOAD_SECONDS

    def release(self, handles: Sequence[str]) -> None:
        for handle in handles:
            if handle in self._jobs:
                process, log = self._jobs.pop(handle)
                with process, log:
                    self._deadlines.pop(handle, None)

    def close(self) -> None:
        self.release(list(self._jobs))

    def _state(self, handle: str) -> JobState:
        if handle not in self._jobs:
            return JobState("ended", "lost")
        process, log = self._jobs[handle]
        code = process.poll()
        if code is None:
            if time.monotonic() > self._deadlines.get(handle, float("inf")):
                with suppress(ProcessLookupError):
                    process.send_signal(signal.SIGKILL)
            return JobState("running")
        terminal.groups.discard(process.pid)
        cause: Cause = "cancelled" if handle in self._deadlines else "exit"
        text = log_tail(log) if code else ""
        return JobState("ended", cause, code if code >= 0 else 128 - code, log=text)
