"""A pipeline made ready to run: its parameters converted, its body traced and its graph checked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from msgspec import Struct

from stepwell.authoring.binding import caller
from stepwell.authoring.data import Data
from stepwell.authoring.definitions import defined
from stepwell.authoring.pipeline import Pipeline
from stepwell.config.settings import Settings
from stepwell.fingerprint.project import Project
from stepwell.jobs.targets import ComputeTargets
from stepwell.loading import checks
from stepwell.loading.mistakes import users_mistakes
from stepwell.loading.params import convert_params
from stepwell.loading.program import Program
from stepwell.loading.request import Request
from stepwell.loading.secret_files import note_project_secrets
from stepwell.loading.tracer import GraphTracer
from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.graph import Graph
from stepwell.model.secrecy import blank, declare_named, secret_values
from stepwell.model.urls import is_url
from stepwell.reuse.code import Name
from stepwell.runner.mirroring import check_mirrors
from stepwell.runner.target_checks import check_targets


class TracedPipeline(Struct, frozen=True):
    name: str
    experiment: str
    request: Request
    settings: Settings
    sites: ComputeTargets
    project: Project
    program: Program
    graph: Graph
    params: dict[str, str]  # as JSON text, fit to be stored
    literals: Path  # holds the larger arguments until a task needs them
    anonymous: dict[Name, list[object]]


def _check_request(request: Request) -> None:
    if request.jobs is not None and request.jobs < 1:
        raise UsageError(f"-j {request.jobs} would run nothing", "Give 1 or more.")
    if request.experiment is not None and not request.experiment.strip():
        raise UsageError("the experiment's name is empty", "Give a name, or leave it out.")
    if "" in request.labels:
        raise UsageError("a label has no key", "Write it like --label build=41.")


def _from_root(value: Any, root: Path) -> object:
    """A path on the command line starts at the root, also if the import has left that folder."""
    if type(value) in (list, tuple, set):
        return type(value)(_from_root(each, root) for each in value)
    if isinstance(value, Data) and not is_url(value._where):
        return type(value)(root / value)
    return root / value if isinstance(value, Path) else value


def _shown(name: str, value: object) -> str:
    if isinstance(value, Data):
        value = value.url
    if not isinstance(value, str | int | float | None):
        from stepwell.store.encoding.codecs import describe, jsonable

        try:
            value = jsonable(value)
        except ValueError:
            value = describe(value)
    text = blank(serial.dumps(value).decode(), secret_values(), name)
    # A secret may have been a number, and the text must still be JSON.
    is_broken = text != "null" and serial.loads_or_none(text.encode(), object) is None
    return serial.dumps(text).decode() if is_broken else text


@contextmanager
def trace(
    pipeline: Pipeline[..., Any],
    program: Program,
    settings: Settings,
    request: Request,
    around_body: AbstractContextManager[None] | None = None,
) -> Iterator[TracedPipeline]:
    _check_request(request)
    if request.checked:
        check_mirrors(settings)
    if program.format and program.format.has_free_tags:
        settings = settings._replace(known_tags=frozenset())
    project = Project(program.root)
    params = convert_params(pipeline, request.params)
    if program.entry and Path.cwd() != program.root:
        params |= {name: _from_root(params[name], program.root) for name in request.params}
    declare_named(params)
    declare_named(request.labels)
    note_project_secrets(program)
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-") as folder,
        closing(ComputeTargets(settings)) as sites,
    ):
        tracer = GraphTracer(program, Path(folder))
        recording = program.states.recording(pipeline, params.values())
        mistakes = users_mistakes(project, f"tracing '{pipeline.name}'")
        with recording, mistakes, around_body or nullcontext():
            graph = tracer.trace(lambda: checks.called(caller(pipeline)(params), pipeline))
        # In a script or a notebook, steps of other pipelines and older cells are still around.
        program.register(defined() if program.entry or _has_dynamic(graph) else ())
        if request.until is not None:
            graph = checks.cut_at(graph, request.until, pipeline._where)
        for node in graph.nodes:
            node.where = node.where if project.is_project_file(node.where) else pipeline._where
        checks.check_tags(graph, program.definitions if program.entry else (), settings)
        checks.check_refresh(request.refresh, graph, defined(), pipeline._where)
        if request.checked:
            named = (params[name] for name in request.params)
            sources = (each._where for each in named if isinstance(each, Data))
            checks.check_sources(graph, sources, program.root)
            check_targets(graph, program, project, settings, sites)
        yield TracedPipeline(
            name=pipeline.name,
            experiment=request.experiment or pipeline.name,
            request=request,
            settings=settings,
            sites=sites,
            project=project,
            program=program,
            graph=graph,
            params={name: _shown(name, value) for name, value in params.items()},
            literals=Path(os.path.realpath(folder)),
            anonymous=tracer.packer.anonymous,
        )


def _has_dynamic(graph: Graph) -> bool:
    return any(node.kind == "dynamic" for node in graph.nodes)
