"""Listing runs, and showing one."""

import time
import typing
from itertools import islice

import click

from stepwell.cli.options import json_option, opened_store, pairs, run_argument, store_options
from stepwell.cli.output import say, say_json, say_table
from stepwell.model import serial
from stepwell.model.durations import format_seconds
from stepwell.model.records import RunRecord, RunStatus
from stepwell.reports import text
from stepwell.reports.runs import read_run, run_json

_RESULT_LENGTH = 500
_PARAM_LENGTH = 30
_DEFAULT_LIMIT = 50


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _assignments(entries: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in entries.items())


def _telling_params(runs: list[RunRecord]) -> list[str]:
    """For each run, the parameters in which runs of its experiment differ."""
    seen: dict[tuple[str, str], set[str]] = {}
    for run in runs:
        for name, value in run.params.items():
            seen.setdefault((run.experiment, name), set()).add(value)
    return [
        " ".join(
            f"{name}={_cut(value, _PARAM_LENGTH)}"
            for name, value in run.params.items()
            if len(seen[run.experiment, name]) > 1
        )
        for run in runs
    ]


def _cut(words: str, length: int) -> str:
    return words if len(words) <= length else f"{words[:length]} ..."


def _row(run: RunRecord, params: str) -> list[str]:
    took = format_seconds(run.finished - run.started) if run.finished else ""
    details = text.counts_line(run.counts), _assignments(run.labels), params
    return [run.id, run.status, run.experiment, _local_time(run.started), took, *details]


@click.command()
@click.option("--experiment", metavar="NAME", help="Only runs of this experiment.")
@click.option("--label", multiple=True, metavar="KEY=VALUE", help="Only runs with this label.")
@click.option("--status", type=click.Choice(typing.get_args(RunStatus)), help="Only such runs.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    default=_DEFAULT_LIMIT,
    help=f"At most N; 0 for all. Default: {_DEFAULT_LIMIT}.",
)
@store_options
@json_option
def runs(
    experiment: str | None,
    label: tuple[str, ...],
    status: str | None,
    limit: int,
    profile: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """List runs, newest first.

    \b
    Example:
      stepwell runs --experiment main --label build=41 --status failed
    """
    labels = pairs(label, "--label")
    with opened_store(profile, store) as opened:
        matching = (
            run
            for run in opened.journals.newest_first()
            if experiment in (None, run.experiment)
            and status in (None, run.status)
            and labels.items() <= run.labels.items()
        )
        found = list(islice(matching, limit or None))
        if as_json:
            say_json([run_json(run) for run in found])
        elif found:
            heading = ["RUN", "STATUS", "EXPERIMENT", "STARTED", "TOOK", "STEPS", "LABELS"]
            params = _telling_params(found)
            heading.append("PARAMETERS" if any(params) else "")
            say_table([heading, *map(_row, found, params)])
        else:
            kind = "such runs" if experiment or labels or status else "runs"
            click.echo(f"There are no {kind} in {opened.volume.url()}.", err=True)
        if next(matching, None):
            click.echo("There are older runs; --limit 0 lists them all.", err=True)


@click.command()
@run_argument
@store_options
@json_option
def show(run: str | None, profile: str | None, store: str | None, as_json: bool) -> None:
    """Show a run: its steps, metrics and result. RUN is an id, a prefix of one, or `latest`.

    \b
    Example:
      stepwell show latest --json
    """
    with opened_store(profile, store) as opened:
        found = read_run(opened, run or "latest")
        report = found.to_json()
    if as_json:
        say_json(report)
        return
    record, steps = found._record, [step._record for step in found.steps]
    result = "" if report["result"] is None else serial.dumps(report["result"]).decode()
    facts = {
        "Experiment": record.experiment,
        "Started": _local_time(record.started),
        "Parameters": _assignments(record.params),
        "Labels": _assignments(record.labels),
        "Result": _cut(result, _RESULT_LENGTH),
    }
    say(text.run_line(record))
    say_table([(f"  {name}", fact) for name, fact in facts.items() if fact])
    say("")
    say_table([(s.id, s.status, text.step_time(s), text.step_details(s)) for s in steps])
    say(*text.closing_report(record, steps))
