"""Drawing a pipeline."""

from typing import TYPE_CHECKING, Any

import click

from stepwell.cli.launching import PipelineCommand, pipeline_options, traced_from
from stepwell.cli.output import say, say_json, say_table
from stepwell.config.routing import target_of
from stepwell.config.settings import DEFAULT_TARGET
from stepwell.reports.diagrams import Box, as_dot, as_mermaid, as_rows

if TYPE_CHECKING:
    from stepwell.runner.traced import TracedPipeline


def _boxes(traced: "TracedPipeline") -> list[Box]:
    boxes = []
    listings: dict[str, list[str]] = {}  # they aren't drawn, so their needs pass through them
    for node in traced.graph.nodes:
        needs = list(dict.fromkeys(n for need in node.needs() for n in listings.get(need, [need])))
        if node.kind == "files":
            listings[node.id] = needs
        elif node.kind == "dynamic":
            boxes.append(Box(node.id, node.kind, DEFAULT_TARGET, "local", needs))
        else:
            target = target_of(node.options, traced.settings, node.where)
            backend = traced.settings.compute[target].backend
            boxes.append(
                Box(node.id, "exit" if node.on_exit else node.kind, target, backend, needs)
            )
    return boxes


@click.command(cls=PipelineCommand)
@pipeline_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "mermaid", "dot"]),
    default="text",
    help="How to draw it. Default: text.",
)
def graph(as_json: bool, form: str, **options: Any) -> None:
    """Draw a pipeline's steps, what each needs, and where each runs.

    \b
    Example:
      stepwell graph pipeline.py --profile cluster --format mermaid
    """
    with traced_from(options, checked=False) as traced:
        boxes = _boxes(traced)
    if as_json:
        say_json({"pipeline": traced.name, "steps": [box._asdict() for box in boxes]})
    elif form == "text":
        say_table(as_rows(boxes))
    else:
        say(*(as_mermaid if form == "mermaid" else as_dot)(boxes))
