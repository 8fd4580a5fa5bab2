"""The driver's end of the mirror.

All else happens in a process of its own. So nothing that MLflow imports, sets or opens can reach
a step, also in the next `sw.run` of a notebook, and a call that hangs can be left behind.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from stepwell.integrations.mlflow.messages import Report, RunEnded, Start, StepChanged
from stepwell.model import serial
from stepwell.model.records import RunRecord, StepRecord
from stepwell.reports.progress import Progress
from stepwell.store.store import Store

# A module of the project must not stand in for a library, so the driver's path comes last.
_BOOT = (
    "import sys; sys.path += sys.argv[1:]; "
    "from stepwell.integrations.mlflow.process import main; main()"
)
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
_UNREMARKED_SECONDS = 2


class Link:
    def __init__(
        self, tracking_uri: str, root: Path, store: Store, run: RunRecord, progress: Progress
    ) -> None:
        self._store = store
        self._run = run
        self._progress = progress
        self._statuses: dict[str, str] = {}
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._ended = threading.Event()
        self._send(Start(tracking_uri, run))
        threading.Thread(
            target=self._attend, args=(root,), name="stepwell-mlflow", daemon=True
        ).start()

    def step(self, step: StepRecord) -> None:
        earlier, self._statuses[step.id] = self._statuses.get(step.id), step.status
        if step.status not in (earlier, "waiting"):
            self._send(StepChanged(step, self._store.volume.url(step.folder)))

    def close(self) -> None:
        """After Ctrl-C the process goes on alone. It sets its own limit on waiting."""
        self._send(RunEnded(self._run))
        self._lines.put(b"")
        if not self._ended.wait(_UNREMARKED_SECONDS):
            self._progress.notice("Waiting for MLflow.")
            self._ended.wait()

    def _send(self, message: Start | StepChanged | RunEnded) -> None:
        self._lines.put(serial.dumps(message) + b"\n")

    def _attend(self, root: Path) -> None:
        try:
            with subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(os.path.abspath, sys.path)],
                cwd=root,
                env=os.environ | _NO_TELEMETRY,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C cancels the run, which is then to be mirrored
            ) as process:
                feeder = threading.Thread(
                    target=self._feed, args=(process,), name="stepwell-mlflow-feed", daemon=True
                )
                feeder.start()
                self._relay_reports(process)
                self._lines.put(b"")
                feeder.join()
            if process.returncode:
                raise OSError(f"its process ended with the status {process.returncode}")
        except OSError as error:
            self._progress.warn(f"the run isn't fully mirrored to MLflow: {error}")
        finally:
            self._ended.set()

    def _feed(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            while line := self._lines.get():
                process.stdin.write(line)
                process.stdin.flush()

    def _relay_reports(self, process: "subprocess.Popen[bytes]") -> None:
        for line in process.stdout or ():
            if report := serial.loads_or_none(line, Report):
                (self._progress.warn if report.is_warning else self._progress.notice)(report.text)
