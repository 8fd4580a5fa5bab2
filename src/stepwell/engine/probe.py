"""Trying a compute target with a tiny task."""

import platform
import tempfile
from pathlib import Path
from typing import NamedTuple

from stepwell.authoring.pipeline import pipeline
from stepwell.authoring.step import step
from stepwell.config.settings import DEFAULT_TARGET, Settings
from stepwell.display.progress import Progress
from stepwell.engine.request import Request
from stepwell.engine.running import run_traced
from stepwell.engine.sites import Sites, place_of
from stepwell.engine.traced import trace
from stepwell.model.errors import StepwellError
from stepwell.model.urls import is_url
from stepwell.store.store import INTERNAL
from stepwell.worker.program import Program


class Probed(NamedTuple):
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


class _Silence(Progress):
    def _write(self, lines: str) -> None:
        pass


def probe(name: str, settings: Settings) -> Probed:
    """It runs in a store of its own within the real one, so it is nobody's `latest` run."""
    target = settings.compute[name]
    store = settings.store if is_url(settings.store) else place_of(settings).store
    try:
        with tempfile.TemporaryDirectory() as empty:
            root = Path(empty) if Sites(settings)[name].ships_code else settings.root
            own = settings._replace(
                root=root,
                store=f"{store.rstrip('/')}/{INTERNAL}/doctor",
                compute={DEFAULT_TARGET: target},
                lines={},
            )
            with trace(doctor, Program(root), own, Request()) as traced:
                run = run_traced(traced, _Silence())
    except StepwellError as error:
        message = error.message.removeprefix(f"'{DEFAULT_TARGET}': ")
        return Probed(name, target.backend, False, message, error.hint)
    if failure := run.steps[0]._record.failure or run._record.failure:
        message = failure.message.replace(f"'{DEFAULT_TARGET}'", f"'{name}'")
        return Probed(name, target.backend, False, message, failure.hint or failure.log_tail)
    if run.status == "cancelled":
        raise KeyboardInterrupt
    return Probed(name, target.backend, True, run.to_json()["result"])
