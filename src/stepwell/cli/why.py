"""Why the steps of a run ran."""

import difflib
from collections.abc import Callable
from functools import cache, partial

import click

from stepwell.cli import options
from stepwell.cli.output import say, say_json
from stepwell.display import text
from stepwell.engine.runs import StepRun
from stepwell.model.records import CodeDescription, Reason
from stepwell.reuse.reasons import read_description
from stepwell.reuse.wording import reason_json, sentence

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_Describe = Callable[[str], CodeDescription | None]


def _diff(reason: Reason, describe: _Describe) -> str:
    if reason.kind != "code" or not reason.before:
        return ""
    before, after = (
        (found.sources.get(f"code:{reason.subject}", "") if found else "").splitlines()
        for found in map(describe, (reason.before, reason.after))
    )
    return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])


def _as_json(step: StepRun, describe: _Describe) -> dict[str, object]:
    reasons = [
        reason_json(reason) | ({"diff": diff} if (diff := _diff(reason, describe)) else {})
        for reason in step._record.reasons
    ]
    return step.to_json() | {"reasons": reasons}


def _explain(step: StepRun, describe: _Describe) -> None:
    record = step._record
    details = text.step_details(record, with_reasons=False)
    say(f"{step.id}: {step.status}" + (f" ({details})" if details else ""))
    for reason in record.reasons:
        say(f"  - {sentence(reason)}")
        for line in _diff(reason, describe).splitlines():
            click.secho(f"      {text.printable(line)}", fg=_COLOURS.get(line[:1]))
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
            say_json({"id": found.id, "steps": [_as_json(each, describe) for each in steps]})
            return
        for each in steps:
            _explain(each, describe)
