"""These commands read stored runs: `runs`, `show`, `why` and `logs`."""

import sys
import time
import typing
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import islice

import click

from stepwell.cli.options import (
    json_option,
    pairs,
    run_and_step,
    run_argument,
    step_argument,
    with_store,
)
from stepwell.cli.output import say, say_json, say_table
from stepwell.model import serial
from stepwell.model.records import Reason, RunRecord, RunStatus
from stepwell.model.units import format_seconds
from stepwell.reports import text
from stepwell.reports.runs import Run, StepRun, explained, read_run, run_json
from stepwell.reuse.wording import Describe, read_description, reason_diff, sentence
from stepwell.store.store import Store

_RESULT_LENGTH = 500
_PARAM_LENGTH = 30
_DEFAULT_LIMIT = 50


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _assignments(entries: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in entries.items())


def _telling_params(runs: list[RunRecord]) -> list[str]:
    """Return, for each run, the parameters in which runs of its experiment differ."""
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
@with_store
@json_option
def runs(
    store: Store,
    experiment: str | None,
    label: tuple[str, ...],
    status: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, newest first.

    \b
    Example:
      stepwell runs --experiment main --label build=41 --status failed
    """
    labels = pairs(label, "--label")
    matching = (
        run
        for run in store.journals.newest_first()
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
        click.echo(f"There are no {kind} in {store.volume.url()}.", err=True)
    if next(matching, None):
        click.echo("There are older runs; --limit 0 lists them all.", err=True)


@click.command()
@run_argument
@with_store
@json_option
def show(store: Store, run: str | None, as_json: bool) -> None:
    """Show a run: its steps, metrics and result. RUN is an id, a prefix of one, or `latest`.

    \b
    Example:
      stepwell show latest --json
    """
    found = read_run(store, run or "latest")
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


_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def say_code_diff(diff: str, indent: str) -> None:
    for line in diff.splitlines():
        click.secho(f"{indent}{text.printable(line)}", fg=_COLOURS.get(line[:1]))


def _explain(step: StepRun, describe: Describe) -> None:
    record = step._record
    details = text.step_details(record, with_reasons=False)
    say(f"{step.id}: {step.status}" + (f" ({details})" if details else ""))
    say_reasons(record.reasons, describe)
    say(*(f"  note: {note}" for note in record.notes))


def say_reasons(reasons: Iterable[Reason], describe: Describe) -> None:
    for reason in reasons:
        say(f"  - {sentence(reason)}")
        say_code_diff(reason_diff(reason, describe), "      ")


@click.command()
@run_argument
@step_argument
@with_store
@json_option
def why(store: Store, run: str | None, step: str | None, as_json: bool) -> None:
    """Say why each step ran, with a diff for code. RUN defaults to the latest.

    \b
    Examples:
      stepwell why
      stepwell why train
    """
    found, chosen = run_and_step(store, run, step)
    steps = [chosen] if chosen else list(found.steps)
    describe = cache(partial(read_description, store))
    if as_json:
        say_json({"id": found.id, "steps": [explained(each, describe) for each in steps]})
        return
    for each in steps:
        _explain(each, describe)


_POLL_SECONDS = 0.2
_OPEN = ("waiting", "running")


def _log_pieces(
    store: Store, run: RunRecord, wanted: str | None, follow: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield whole lines of each step's log, as they are written."""
    offsets: Counter[str] = Counter()
    ended: set[str] = set()
    while True:
        # The status is read before the logs, so that their last lines aren't missed.
        run = store.journals.reread(run)
        for step in store.journals.steps(run):
            if wanted in (None, step.id) and step.id not in ended and step.status != "waiting":
                data = store.folders.read_log(step.folder, offsets[step.id])
                if step.status not in _OPEN:
                    ended.add(step.id)
                elif follow:
                    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                offsets[step.id] += len(data)
                if data:
                    yield step.id, data
        if not follow or run.status != "running" or wanted in ended:
            return
        time.sleep(_POLL_SECONDS)


def _run_and_step_of_logs(
    store: Store, run: str | None, step: str | None, follow: bool
) -> tuple[Run, str | None]:
    if follow and run and step and (found := read_run(store, run)).status == "running":
        return found, step  # A dynamic pipeline may yet make that step.
    found, chosen = run_and_step(store, run, step)
    return found, chosen.id if chosen else None


@click.command()
@run_argument
@step_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the step or the run ends.")
@with_store
@json_option
def logs(store: Store, run: str | None, step: str | None, follow: bool, as_json: bool) -> None:
    """Print a step's output, or that of all steps. RUN defaults to the latest.

    \b
    Examples:
      stepwell logs latest train
      stepwell logs --follow
    """
    found, wanted = _run_and_step_of_logs(store, run, step, follow)
    pieces = _log_pieces(store, found._record, wanted, follow)
    if as_json:
        texts = {each.id: b"" for each in found.steps if wanted in (None, each.id)}
        for name, data in pieces:
            texts[name] = texts.get(name, b"") + data
        steps = [{"id": name, "log": log.decode(errors="replace")} for name, log in texts.items()]
        say_json({"id": found.id, "steps": steps})
        return
    for name, data in pieces:
        if wanted is None:
            data = b"".join(f"{name} | ".encode() + line + b"\n" for line in data.splitlines())
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
