"""`kedro stepwell ...` runs Stepwell's commands with the project as their target."""

import os
import sys
from typing import Any

import click

# This many words stand before the target.
_TARGET_AFTER = {"run": 1, "check": 1, "plan": 1, "graph": 1, "export": 2}


@click.group(name="Stepwell")
def commands() -> None:
    """Kedro merges this group's commands into its own."""


@commands.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def stepwell(metadata: Any, words: tuple[str, ...]) -> None:
    """Run with Stepwell, which reuses each node until something it read changes."""
    if words and (place := _TARGET_AFTER.get(words[0])):
        words = (*words[:place], str(metadata.project_path), *words[place:])
    sys.stdout.flush()
    # Kedro has imported the project unwatched, and exact reuse needs to see that happen.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "stepwell", *words])
