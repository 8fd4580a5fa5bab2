"""Why the steps of a run ran."""

from functools import cache, partial

import click

from stepwell.cli import options
from stepwell.cli.output import say, say_json
from stepwell.reports import text
from stepwell.reports.runs import StepRun, explained
from stepwell.reuse.diffs import Describe, read_description, reason_diff
from stepwell.reuse.wording import sentence

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def say_code_diff(diff: str, indent: str) -> None:
    for line in diff.splitlines():
        click.secho(f"{indent}{text.printable(line)}", fg=_COLOURS.get(line[:1]))


def _explain(step: StepRun, describe: Describe) -> None:
    record = step._record
    details = text.step_details(record, with_reasons=False)
    say(f"{step.id}: {step.status}" + (f" ({details})" if details else ""))
    for reason in record.reasons:
        say(f"  - {sentence(reason)}")
        say_code_diff(reason_diff(reason, describe), "      ")
    say(*(f"  note: {note}" for note in record.notes))


@click.command()
@options.run_argument
@options.step_argument
@options.store_options
@options.json_option
def why(
    run: str | None, step: str | None, profile: str | None, store: str | None, as_json: bool
) -> None:
    """Say why each step ran, with a diff for code. RUN defaults to the latest.

    \b
    Examples:
      stepwell why
      stepwell why train
    """
    with options.opened_store(profile, store) as opened:
        found, chosen = options.run_and_step(opened, run, step)
        steps = [chosen] if chosen else list(found.steps)
        describe = cache(partial(read_description, opened))
        if as_json:
            say_json({"id": found.id, "steps": [explained(each, describe) for each in steps]})
            return
        for each in steps:
            _explain(each, describe)
