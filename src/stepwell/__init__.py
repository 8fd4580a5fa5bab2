"""Stepwell: a step is reused exactly when nothing it read has changed."""

from importlib import import_module
from typing import TYPE_CHECKING

# These two must load before the project does.
from stepwell.fingerprint.state import imports as _imports  # noqa: F401
from stepwell.model import entropy as _entropy  # noqa: F401
from stepwell.model.errors import StepwellError, StorageError, UsageError
from stepwell.model.version import __version__

if TYPE_CHECKING:
    from stepwell.authoring.command import command
    from stepwell.authoring.context import Context, Skip, context, log_metric
    from stepwell.authoring.data import Dir, File
    from stepwell.authoring.listing import files
    from stepwell.authoring.mapping import Mapped
    from stepwell.authoring.pipeline import Pipeline, on_exit, pipeline
    from stepwell.authoring.step import Step, step
    from stepwell.reports.api import Runs, get_run, runs
    from stepwell.reports.runs import Run, StepRun
    from stepwell.runner.api import run
else:
    _HOMES = {
        "authoring.command": ("command",),
        "authoring.context": ("Context", "Skip", "context", "log_metric"),
        "authoring.data": ("Dir", "File"),
        "authoring.listing": ("files",),
        "authoring.mapping": ("Mapped",),
        "authoring.pipeline": ("Pipeline", "on_exit", "pipeline"),
        "authoring.step": ("Step", "step"),
        "reports.api": ("Runs", "get_run", "runs"),
        "reports.runs": ("Run", "StepRun"),
        "runner.api": ("run",),
    }

    def __getattr__(name: str) -> object:
        """A name is loaded on first use, since every command imports this package."""
        for home, names in _HOMES.items():
            if name in names:
                found = getattr(import_module(f"stepwell.{home}"), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'stepwell' has no attribute {name!r}")

    def __dir__() -> list[str]:
        """Completion offers the public names, and not the subpackages that happen to be loaded."""
        return [*{*__all__, *(name for name in globals() if name.startswith("__"))}]


__all__ = [
    "Context",
    "Dir",
    "File",
    "Mapped",
    "Pipeline",
    "Run",
    "Runs",
    "Skip",
    "Step",
    "StepRun",
    "StepwellError",
    "StorageError",
    "UsageError",
    "__version__",
    "command",
    "context",
    "files",
    "get_run",
    "log_metric",
    "on_exit",
    "pipeline",
    "run",
    "runs",
    "step",
]
