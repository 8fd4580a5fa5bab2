"""This module makes a loaded pipeline ready to run, with `loading`, and checks its targets."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from stepwell.authoring.data import Data
from stepwell.authoring.definitions import Definition, defined
from stepwell.authoring.pipeline import Pipeline
from stepwell.authoring.signatures import caller
from stepwell.authoring.step import Step
from stepwell.config.settings import Settings, target_of
from stepwell.fingerprint.code.executed import noting_executed
from stepwell.fingerprint.code.reader import CodeReader
from stepwell.fingerprint.code.sources import loaded_sources
from stepwell.fingerprint.project import Project
from stepwell.jobs.targets import ComputeTargets
from stepwell.loading.checks import (
    called,
    check_refresh,
    check_sources,
    check_tags,
    cut_at,
    users_mistakes,
)
from stepwell.loading.program import Program
from stepwell.loading.request import RunRequest, params_of, shown_param
from stepwell.loading.secret_search import note_project_secrets
from stepwell.loading.tracer import GraphTracer
from stepwell.model.debug import debug
from stepwell.model.errors import StepwellError
from stepwell.model.graph import Graph
from stepwell.model.options import Options
from stepwell.model.secrecy import declare_named
from stepwell.reuse.code import Name
from stepwell.runner.mirrors import check_mirrors

if TYPE_CHECKING:
    from stepwell.reports.runs import Run
    from stepwell.reuse.load_watch import LoadWatch


class TracedPipeline(Struct, frozen=True):
    """A pipeline whose graph has passed its checks. A run, a plan and an export start from it."""

    name: str
    experiment: str
    request: RunRequest
    settings: Settings
    targets: ComputeTargets
    project: Project
    program: Program
    graph: Graph
    params: dict[str, str]  # Each is JSON text that is fit to be stored.
    literals: Path  # This folder holds the larger arguments until a task needs them.
    anonymous: dict[Name, list[object]]  # It has the lambdas and local classes in arguments.

    def conclude(self, run: "Run", show_error: Callable[[StepwellError], None]) -> bool:
        """Tell the pipeline's format, if it has one, how the run ended, and say if that worked."""
        try:
            if self.program.format:
                with users_mistakes(self.project, "ending the run"):
                    self.program.format.conclude(run)
        except StepwellError as error:
            show_error(error)
            return False
        return True


@contextmanager
def trace(
    pipeline: Pipeline[..., Any],
    program: Program,
    settings: Settings,
    request: RunRequest,
    around_body: AbstractContextManager[None] | None = None,
    watch: "LoadWatch | None" = None,
) -> Iterator[TracedPipeline]:
    """Trace and check a pipeline. Its targets and its folder of literals last until the end.

    A `watch` that has followed the import goes on until the body has ended.
    """
    tracing = watch.tracing if watch else nullcontext
    request.check()
    if program.format and program.format.has_free_tags:
        settings = settings._replace(known_tags=frozenset())
    if request.checked:
        check_mirrors(settings)
    project = Project(program.root)
    with tracing():  # A parameter's class may be the project's.
        params = params_of(pipeline, request, program.root if program.entry else None)
    declare_named(params)
    declare_named(request.labels)
    note_project_secrets(program, loaded_sources())
    with tempfile.TemporaryDirectory(prefix="stepwell-") as folder, ExitStack() as stack:
        tracer = GraphTracer(program, Path(folder))
        recording = program.states.recording(pipeline, params.values())
        mistakes = users_mistakes(project, f"tracing '{pipeline.name}'")
        with (
            noting_executed(program.states, pipeline, params),
            recording,
            mistakes,
            around_body or tracing(),
        ):
            graph = tracer.trace(lambda: called(caller(pipeline)(params), pipeline))
        if watch:
            watch.stop(own=[Path(folder), Path(os.path.realpath(folder))])
        targets = stack.enter_context(closing(ComputeTargets(settings)))
        # In a script or a notebook, steps of other pipelines and older cells are still around.
        program.register(defined() if program.entry or _has_dynamic(graph) else ())
        if request.until is not None:
            graph = cut_at(graph, request.until, pipeline._where)
        for node in graph.nodes:
            node.where = node.where if project.is_project_file(node.where) else pipeline._where
        check_tags(graph, program.definitions if program.entry else (), settings)
        check_refresh(request.refresh, graph, defined(), pipeline._where)
        if request.checked:
            named = (params[name] for name in request.params if name in params)
            sources = (each._where for each in named if isinstance(each, Data))
            check_sources(graph, sources, program.root)
            _check_targets(graph, program, project, settings, targets)
        debug("'%s' has %d nodes, and has passed its checks", pipeline.name, len(graph.nodes))
        shown = program.format.parameters(params) if program.format else params
        yield TracedPipeline(
            name=pipeline.name,
            experiment=request.experiment or pipeline.name,
            request=request,
            settings=settings,
            targets=targets,
            project=project,
            program=program,
            graph=graph,
            params={name: shown_param(name, value) for name, value in shown.items()},
            literals=Path(os.path.realpath(folder)),
            anonymous=tracer.packer.anonymous,
        )


def _has_dynamic(graph: Graph) -> bool:
    return any(node.kind == "dynamic" for node in graph.nodes)


def _check_targets(
    graph: Graph, program: Program, project: Project, settings: Settings, targets: ComputeTargets
) -> None:
    """Find the targets' faults before anything is uploaded or started.

    Every step that is defined counts, since a dynamic pipeline may call any.
    """
    steps: list[tuple[Definition, Options]] = [
        (each, each._options) for each in program.definitions if isinstance(each, Step)
    ]
    steps += [
        (program.definition(node.callee), node.options) for node in graph.nodes if node.is_step
    ]
    placed = []
    for step, options in steps:
        name = target_of(options, settings, step._where)
        placed.append((step.__wrapped__, targets.for_step(name, step.__wrapped__)))
    used = dict.fromkeys(target for _, target in placed)
    if _has_dynamic(graph):
        # Its body may give a step any tag.
        used = dict.fromkeys([*(targets[name] for name in settings.compute), *used])
    for target in used:
        debug("checking the target %s", target.name)
        target.check()
    shipping = [target for target in used if target.ships_code]
    if not shipping:
        return
    functions = [function for function, target in placed if target.ships_code]
    shipping[0].shipment().check(
        needed_modules(project, functions),
        only_the_root=bool(program.entry) and any(target.has_image for target in shipping),
    )


def needed_modules(project: Project, functions: Iterable[Callable[..., Any]]) -> set[str]:
    """Return the project's source files that a job needs in order to run these functions."""
    # Reading the code pins every source that it may import, also inside functions.
    reader = CodeReader(project, conceal=str, import_reads={}, state=lambda kind, subject: "")
    for function in functions:
        reader.fingerprint(function)
    # A script's own code travels by value, and its process may have any other modules loaded.
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return set(filter(project.is_project_file, loaded_sources())) - {os.path.abspath(script)}
