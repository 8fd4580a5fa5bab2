"""`sw.run` gives a script or a notebook the command line's powers."""

import atexit
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stepwell.authoring.callsite import mistake
from stepwell.authoring.context import TaskScope, current_task
from stepwell.authoring.definitions import active_trace
from stepwell.authoring.pipeline import Pipeline
from stepwell.backends.registry import target_type
from stepwell.config.settings import Settings, find_root, load_settings
from stepwell.fingerprint.code.sources import forget_sources, pin_sources
from stepwell.fingerprint.project import Project
from stepwell.libraries import notebook
from stepwell.loading.program import Program, is_importing
from stepwell.loading.request import RunRequest
from stepwell.reports.api import remember_store
from stepwell.reports.display import choose_progress
from stepwell.reports.runs import Run
from stepwell.runner.run import run_traced
from stepwell.runner.traced import trace


def _root_of(pipeline: Pipeline[..., Any]) -> Path:
    file = getattr(sys.modules.get(pipeline.__module__), "__file__", None)
    here = Path.cwd()
    is_own = file and os.path.exists(file) and Project(here).is_project_file(file)
    return find_root(
        Path(os.path.realpath(os.path.dirname(file) or ".")) if file and is_own else here
    )


def run(
    pipeline: Pipeline[..., Any],
    params: Mapping[str, object] | None = None,
    labels: Mapping[str, object] | None = None,
    *,
    experiment: str | None = None,
    profile: str | None = None,
    store: "str | os.PathLike[str] | None" = None,
    no_cache: bool = False,
    refresh: str | Sequence[str] = (),
    until: str | None = None,
    jobs: int | None = None,
    quiet: bool = False,
) -> Run:
    """Run a pipeline and return the run, also if a step failed.

    `params` are the pipeline's arguments, and `labels` are stored with the run. The keywords mean
    what the options of `stepwell run` with those names do, and `jobs` is `-j`. A mistake that is
    found before anything runs raises `UsageError`.
    """
    if not isinstance(pipeline, Pipeline):
        raise mistake(
            f"sw.run needs a pipeline, not {type(pipeline).__name__}",
            'Pass the @sw.pipeline function without calling it: sw.run(main, params={"alpha": 1}).',
        )
    if active_trace() or is_importing():
        raise mistake(
            "sw.run is called while the file is being loaded or traced",
            'Put the call under `if __name__ == "__main__":`.',
        )
    request = RunRequest(
        params=dict(params or {}),
        labels={str(key): str(value) for key, value in (labels or {}).items()},
        experiment=experiment,
        no_cache=no_cache,
        refresh=[refresh] if isinstance(refresh, str) else list(refresh),
        until=until,
        jobs=jobs,
    )
    if (step := current_task()).store:
        done, settings = _run_in_step(step, pipeline, request, profile, store, quiet)
    else:
        settings = load_settings(_root_of(pipeline), profile, store, target_type)
        pin_sources(Project(settings.root))
        try:
            with trace(pipeline, Program(settings.root), settings, request) as traced:
                done = run_traced(traced, choose_progress(quiet))
        finally:
            forget_sources()
    remember_store(settings)
    atexit.register(done._store.close)
    if done.status == "cancelled":
        raise KeyboardInterrupt
    if not quiet and notebook():
        _show_pictures(done)
    return done


def _run_in_step(
    step: TaskScope,
    pipeline: Pipeline[..., Any],
    request: RunRequest,
    profile: str | None,
    store: "str | os.PathLike[str] | None",
    quiet: bool,
) -> tuple[Run, Settings]:
    """Run inside a step, with the outer run's root, and its store unless another is named."""
    from stepwell.runner.nested import InnerRun

    inner = InnerRun(step, pipeline.name)
    request = replace(request, parent=step.facts["run_id"])
    with inner.unwatched():
        where = store or (step.store if profile is None else None)
        settings = load_settings(Path(step.root), profile, where, target_type)
        with trace(pipeline, Program(settings.root), settings, request, inner.watched()) as traced:
            done = run_traced(traced, choose_progress(quiet), inner.keep)
    inner.report(done)
    return done, settings


def _show_pictures(done: Run) -> None:
    from stepwell.execute.process.displays import picture_number, show_picture

    for step in done.steps:
        numbered = {picture_number(file.path): file for file in step._record.files}
        for number in sorted(numbered.keys() - {0}):
            file = numbered[number]
            show_picture(file.path, done._store.objects.get(file.digest))
