"""The schema of stepwell.yaml."""

import click

from stepwell.backends.registry import backend_names, target_type
from stepwell.cli.output import say_json
from stepwell.config.schema import json_schema


@click.command()
def schema() -> None:
    """Print the JSON Schema of stepwell.yaml, with the backends that are installed.

    \b
    Example:
      stepwell schema > stepwell.schema.json
    """
    say_json(json_schema({name: target_type(name) for name in backend_names()}))
