"""Printing and following steps' output."""

import sys
import time
from collections import Counter
from collections.abc import Iterator

import click

from stepwell.cli import options
from stepwell.cli.output import say_json
from stepwell.model.records import RunRecord
from stepwell.reports.runs import Run, read_run
from stepwell.store.store import Store

_POLL_SECONDS = 0.2
_OPEN = ("waiting", "running")


def _pieces(
    store: Store, run: RunRecord, wanted: str | None, follow: bool
) -> Iterator[tuple[str, bytes]]:
    """Whole lines of each step's log, as they are written."""
    offsets: Counter[str] = Counter()
    ended: set[str] = set()
    while True:
        # Read before the logs are, so that nothing written before the end is missed.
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


def _choose(
    store: Store, run: str | None, step: str | None, follow: bool
) -> tuple[Run, str | None]:
    if follow and run and step and (found := read_run(store, run)).status == "running":
        return found, step  # a dynamic pipeline may yet make it
    found, chosen = options.run_and_step(store, run, step)
    return found, chosen.id if chosen else None


@click.command()
@options.run_argument
@options.step_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the step or the run ends.")
@options.store_options
@options.json_option
def logs(
    run: str | None,
    step: str | None,
    follow: bool,
    profile: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Print a step's output, or that of all steps. RUN defaults to the latest.

    \b
    Examples:
      stepwell logs latest train
      stepwell logs --follow
    """
    with options.opened_store(profile, store) as opened:
        found, wanted = _choose(opened, run, step, follow)
        pieces = _pieces(opened, found._record, wanted, follow)
        if as_json:
            texts = {each.id: b"" for each in found.steps if wanted in (None, each.id)}
            for name, data in pieces:
                texts[name] = texts.get(name, b"") + data
            steps = [
                {"id": name, "log": log.decode(errors="replace")} for name, log in texts.items()
            ]
            say_json({"id": found.id, "steps": steps})
            return
        for name, data in pieces:
            if wanted is None:
                data = b"".join(f"{name} | ".encode() + line + b"\n" for line in data.splitlines())
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
