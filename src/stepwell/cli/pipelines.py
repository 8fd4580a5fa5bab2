"""The commands that load a pipeline: run, check and plan."""

from typing import TYPE_CHECKING, Any

import click

from stepwell.cli.launching import (
    PipelineCommand,
    detach_option,
    launch,
    pipeline_options,
    traced_from,
)
from stepwell.cli.output import error_json, say, say_json, say_table
from stepwell.model.errors import StepwellError
from stepwell.model.names import count_of
from stepwell.reports import text
from stepwell.reports.choose import choose_progress
from stepwell.reuse.wording import reason_json

if TYPE_CHECKING:
    from stepwell.runner.planning import Planned


@click.command(cls=PipelineCommand)
@pipeline_options
@detach_option
def run(**options: Any) -> int:
    """Run a pipeline, and print its result.

    FILE is a Python file or module, a Kedro project or a Shipyard job file. Without :PIPELINE,
    its only pipeline is run, or else `main`.

    \b
    Examples:
      stepwell run pipeline.py -p alpha=0.1 --label build=41
      stepwell run pipeline.py:nightly --refresh load --json
    """
    return launch(options)


@click.command(cls=PipelineCommand)
@pipeline_options
def check(as_json: bool, **options: Any) -> None:
    """Find mistakes in a pipeline and its config, and run nothing.

    \b
    Example:
      stepwell check pipeline.py -p alpha=0.1
    """
    from stepwell.config.routing import target_of

    try:
        with traced_from(options) as traced:
            nodes, settings = traced.graph.nodes, traced.settings
            steps = [
                {"id": n.id, "name": n.name, "target": target_of(n.options, settings, n.where)}
                for n in nodes
                if n.is_step
            ]
    except StepwellError as error:
        if as_json:
            say_json({"ok": False, "error": error_json(error)})
        raise
    dynamic = sum(node.kind == "dynamic" for node in nodes)
    if as_json:
        say_json({"ok": True, "pipeline": traced.name, "steps": steps})
    else:
        more = f", and {count_of(dynamic, 'dynamic pipeline')} to be traced in the run"
        say(f"'{traced.name}' is ready: {count_of(len(steps), 'step')}{more if dynamic else ''}.")


@click.command(cls=PipelineCommand)
@pipeline_options
def plan(as_json: bool, **options: Any) -> None:
    """Say which steps would be reused, which would run and why. No step runs.

    \b
    Example:
      stepwell plan pipeline.py -p alpha=0.1
    """
    from stepwell.reports.diagrams import placed
    from stepwell.runner import planning

    with traced_from(options) as traced:
        steps = planning.plan(traced, choose_progress(quiet=True).warn)
    if as_json:
        say_json({"pipeline": traced.name, "steps": [_planned_json(step) for step in steps]})
    else:
        say_table(
            [
                (s.id, s.status.replace("_", " "), placed(s.target, s.backend), _why(s))
                for s in steps
            ]
        )


def _planned_json(step: "Planned") -> dict[str, object]:
    described = vars(step) | {
        "reasons": [reason_json(reason) for reason in step.reasons],
        "error": step.error and {"message": step.error},
    }
    return {name: each for name, each in described.items() if each not in (None, "")}


def _why(step: "Planned") -> str:
    if step.status == "depends" and step.depends_on:
        return f"on {', '.join(step.depends_on)}"
    details = text.counts_line(step.items or {}), text.reasons_line(step.reasons), step.error
    return "; ".join(filter(None, details))
