"""Faults of the compute targets that can be found before anything is uploaded or started."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from stepwell.authoring.definitions import Definition
from stepwell.authoring.step import Step
from stepwell.config.settings import Settings, target_of
from stepwell.fingerprint.code.reader import CodeReader
from stepwell.fingerprint.code.sources import loaded_sources
from stepwell.fingerprint.project import Project
from stepwell.jobs.targets import ComputeTargets
from stepwell.loading.program import Program
from stepwell.model.graph import Graph
from stepwell.model.options import Options


def check_targets(
    graph: Graph, program: Program, project: Project, settings: Settings, sites: ComputeTargets
) -> None:
    """Of every step that is defined, since a dynamic pipeline may call any."""
    steps: list[tuple[Definition, Options]] = [
        (each, each._options) for each in program.definitions if isinstance(each, Step)
    ]
    steps += [
        (program.definition(node.callee), node.options) for node in graph.nodes if node.is_step
    ]
    placed = [
        (
            step.__wrapped__,
            sites.for_step(target_of(options, settings, step._where), step.__wrapped__),
        )
        for step, options in steps
    ]
    used = dict.fromkeys(site for _, site in placed)
    if any(node.kind == "dynamic" for node in graph.nodes):
        # Its body may give a step any tag.
        used = dict.fromkeys([*(sites[name] for name in settings.compute), *used])
    for site in used:
        site.check()
    shipping = [site for site in used if site.ships_code]
    if not shipping:
        return
    functions = [function for function, site in placed if site.ships_code]
    shipping[0].shipment().check(
        needed_modules(project, functions),
        only_the_root=bool(program.entry) and any(site.has_image for site in shipping),
    )


def needed_modules(project: Project, functions: Iterable[Callable[..., Any]]) -> set[str]:
    # Reading the code pins every source that it may import, also inside functions.
    reader = CodeReader(project, conceal=str, import_reads={}, state=lambda kind, subject: "")
    for function in functions:
        reader.fingerprint(function)
    # A script's own code travels by value, and its process may have any other modules loaded.
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return set(filter(project.is_project_file, loaded_sources())) - {os.path.abspath(script)}
