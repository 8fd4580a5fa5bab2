"""`stepwell doctor` tries each compute target with a tiny task."""

import os
import platform
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from stepwell.authoring.pipeline import pipeline
from stepwell.authoring.step import step
from stepwell.config.settings import DEFAULT_TARGET, Settings
from stepwell.filesystems.paths import INTERNAL
from stepwell.jobs.targets import ComputeTargets, place_of
from stepwell.loading.program import Program
from stepwell.loading.request import RunRequest
from stepwell.model.errors import StepwellError
from stepwell.model.records import RunRecord
from stepwell.model.units import format_seconds
from stepwell.model.urls import is_url
from stepwell.reports.progress import Progress
from stepwell.runner.run import run_traced
from stepwell.runner.traced import trace


class ProbeResult(NamedTuple):
    """This is what came of trying one target: its answer, or what is wrong and the remedy."""

    target: str
    backend: str
    ok: bool
    message: str
    hint: str = ""


@step(cache=False, timeout="5m")
def answer() -> str:
    return f"ran a task on {platform.node()}, with Python {platform.python_version()}"


@pipeline
def doctor() -> str:
    return answer()


class _Wait(Progress):
    """This display shows nothing. It notes why a job waits, and cancels a run that is late."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._timer = threading.Timer(seconds, self._give_up)
        self.gave_up = False
        self.reason = ""

    @contextmanager
    def showing(self, run: RunRecord) -> Iterator[None]:
        self._timer.start()
        try:
            yield
        finally:
            self._timer.cancel()

    def _give_up(self) -> None:
        self.gave_up = True
        os.kill(os.getpid(), signal.SIGTERM)

    def _write(self, lines: str) -> None:
        self.reason = lines.partition("its job waits: ")[2] or self.reason


def probe(name: str, settings: Settings, seconds: float) -> ProbeResult:
    """Try a target, in a store within the real one, so that this is nobody's `latest` run."""
    target = settings.compute[name]
    store = settings.store if is_url(settings.store) else place_of(settings).store
    wait = _Wait(seconds)
    try:
        with tempfile.TemporaryDirectory() as empty:
            root = Path(empty) if ComputeTargets(settings)[name].ships_code else settings.root
            own = settings._replace(
                root=root,
                store=f"{store.rstrip('/')}/{INTERNAL}/doctor",
                compute={DEFAULT_TARGET: target},
                lines={},
            )
            with trace(doctor, Program(root), own, RunRequest()) as traced:
                run = run_traced(traced, wait)
    except StepwellError as error:
        message = error.message.removeprefix(f"'{DEFAULT_TARGET}': ")
        return ProbeResult(name, target.backend, False, message, error.hint)
    if failure := run.steps[0]._record.failure or run._record.failure:
        message = failure.message.replace(f"'{DEFAULT_TARGET}'", f"'{name}'")
        return ProbeResult(name, target.backend, False, message, failure.hint or failure.log_tail)
    if run.status == "cancelled" and wait.gave_up:
        message = f"no answer within {format_seconds(seconds)}"
        return ProbeResult(name, target.backend, False, message, wait.reason or "Raise --timeout.")
    if run.status == "cancelled":
        raise KeyboardInterrupt
    return ProbeResult(name, target.backend, True, run.to_json()["result"])
