"""The commands that load a pipeline: run, check and plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from stepwell.cli.main import EXIT_CANCELLED, EXIT_FAILED
from stepwell.cli.options import F, json_option, pairs, store_options
from stepwell.cli.output import project_output_to_stderr, say, say_json, say_table
from stepwell.display import text
from stepwell.display.choose import choose_progress
from stepwell.model.names import count_of
from stepwell.reuse.wording import reason_json

if TYPE_CHECKING:
    from stepwell.engine.planning import Planned
    from stepwell.engine.traced import Traced

_EXITS = {"succeeded": 0, "cancelled": EXIT_CANCELLED}
_OPTIONS = [
    click.argument("target", metavar="FILE[:PIPELINE]", type=click.Path(readable=False)),
    click.option("-p", "--param", multiple=True, metavar="NAME=VALUE", help="Set a parameter."),
    click.option("--label", multiple=True, metavar="KEY=VALUE", help="Label the run."),
    click.option("--experiment", metavar="NAME", help="Default: the pipeline's name."),
    store_options,
    click.option("--no-cache", is_flag=True, help="Run every step, and replace its result."),
    click.option("--refresh", multiple=True, metavar="STEP", help="Do so for this step."),
    click.option("--until", metavar="STEP", help="Run only this step and what it needs."),
    click.option("-j", "--jobs", type=int, metavar="N", help="Steps at once. Default: the cores."),
    json_option,
]


def _pipeline_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def _traced(options: dict[str, Any]) -> Iterator["Traced"]:
    from stepwell.config.settings import load_settings
    from stepwell.engine.loading import load, locate
    from stepwell.engine.request import Request
    from stepwell.engine.traced import trace

    request = Request(
        params=pairs(options["param"], "-p"),
        labels=pairs(options["label"], "--label"),
        **{name: options[name] for name in ("experiment", "no_cache", "refresh", "until", "jobs")},
    )
    target = locate(options["target"])
    settings = load_settings(target.root, options["profile"], options["store"])
    with project_output_to_stderr(), trace(*load(target), settings, request) as traced:
        yield traced


@click.command()
@_pipeline_options
def run(as_json: bool, **options: Any) -> int:
    """Run a pipeline, and print its result.

    \b
    Examples:
      stepwell run pipeline.py -p alpha=0.1 --label build=41
      stepwell run pipeline.py:nightly --refresh load --json
    """
    from stepwell.engine.running import run_traced

    with _traced(options) as traced:
        done = run_traced(traced, choose_progress())
    report = done.to_json()
    if as_json:
        say_json(report)
    elif isinstance(report["result"], str):
        print(report["result"])
    elif report["result"] is not None:
        say_json(report["result"])
    return _EXITS.get(done.status, EXIT_FAILED)


@click.command()
@_pipeline_options
def check(as_json: bool, **options: Any) -> None:
    """Find mistakes in a pipeline and its config, and run nothing.

    \b
    Example:
      stepwell check pipeline.py -p alpha=0.1
    """
    from stepwell.config.routing import target_of

    with _traced(options) as traced:
        steps = [
            {"id": n.id, "name": n.name, "target": target_of(n.options, traced.settings, n.where)}
            for n in traced.graph.nodes
            if n.is_step
        ]
        dynamic = sum(node.kind == "dynamic" for node in traced.graph.nodes)
    if as_json:
        say_json({"ok": True, "pipeline": traced.name, "steps": steps})
    else:
        more = f", and {count_of(dynamic, 'dynamic pipeline')} to be traced in the run"
        say(f"'{traced.name}' is ready: {count_of(len(steps), 'step')}{more if dynamic else ''}.")


@click.command()
@_pipeline_options
def plan(as_json: bool, **options: Any) -> None:
    """Say which steps would be reused, which would run and why. No step runs.

    \b
    Example:
      stepwell plan pipeline.py -p alpha=0.1
    """
    from stepwell.engine import planning

    with _traced(options) as traced:
        steps = planning.plan(traced, choose_progress(quiet=True).warn)
    if as_json:
        say_json({"pipeline": traced.name, "steps": [_planned_json(step) for step in steps]})
    else:
        say_table([(step.id, step.status.replace("_", " "), _why(step)) for step in steps])


def _planned_json(step: "Planned") -> dict[str, object]:
    described = vars(step) | {"reasons": [reason_json(reason) for reason in step.reasons]}
    return {name: each for name, each in described.items() if each not in (None, "")}


def _why(step: "Planned") -> str:
    if step.status == "depends":
        return f"on {', '.join(step.depends_on)}"
    details = text.counts_line(step.items or {}), text.reasons_line(step.reasons), step.error
    return "; ".join(filter(None, details))
