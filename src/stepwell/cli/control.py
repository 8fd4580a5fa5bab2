"""Going on with a run, and ending one."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from stepwell.backends.registry import target_type
from stepwell.cli import options as shared
from stepwell.cli.launching import detach_option, launch
from stepwell.cli.main import EXIT_FAILED
from stepwell.cli.output import say, say_json
from stepwell.config.settings import find_runs_root, load_settings
from stepwell.model.errors import UsageError
from stepwell.model.records import RunRecord


def _root_of(run: RunRecord) -> Path:
    """This checkout if it has the run's pipeline, else the one that started the run."""
    here = find_runs_root(Path.cwd())
    return Path(run.launch.root) if run.launch and not (here / run.launch.file).exists() else here


@click.command()
@shared.run_argument
@click.option("-p", "--param", multiple=True, metavar="NAME=VALUE", help="Give a secret again.")
@click.option("-j", "--jobs", type=int, metavar="N", help="Default: as before.")
@shared.store_options
@detach_option
@shared.json_option
def resume(run: str | None, **options: Any) -> int:
    """Go on with a run that was interrupted, failed or was cancelled, under the same id.

    Finished steps are kept, and jobs that still run are attached to.

    \b
    Example:
      stepwell resume latest
    """
    from stepwell.cli.lookup import find_apart

    record = find_apart(options["profile"], options["store"], run or "latest")
    if record.status == "running":
        raise UsageError(
            f"run {record.id} still has its driver",
            f"Follow it: stepwell logs {record.id} --follow",
        )
    if (before := record.launch) is None:
        hint = "Call sw.run again; finished steps are reused."
        raise UsageError(f"run {record.id} was started from Python", hint)
    again = shared.pairs(options["param"], "-p")
    if again.keys() != set(before.withheld):
        wanted = " ".join(f"-p {name}=..." for name in before.withheld)
        raise UsageError(
            "a resumed run keeps its parameters, but for secrets, which aren't stored",
            f"Give just these: {wanted}" if wanted else "Use `stepwell run` to change one.",
        )
    target = str(_root_of(record) / before.file)
    options |= {
        "target": f"{target}:{before.pipeline}" if before.pipeline else target,
        "param": [f"{name}={text}" for name, text in (before.params | again).items()],
        "label": [f"{key}={text}" for key, text in record.labels.items()],
        "experiment": record.experiment,
        "profile": options["profile"] or record.profile,
        "jobs": options["jobs"] or before.jobs,
        **{name: getattr(before, name) for name in ("no_cache", "refresh", "until")},
    }
    return launch(options, record)


@click.command()
@shared.run_argument
@shared.store_options
@shared.json_option
def cancel(run: str | None, profile: str | None, store: str | None, as_json: bool) -> int:
    """End a run and its jobs, wait for that to be confirmed, and list any that survive.

    \b
    Example:
      stepwell cancel latest
    """
    from stepwell.engine.cancelling import cancel_run

    with shared.opened_store(profile, store) as opened:
        record = opened.journals.find(run or "latest")
        was = record.status

        chosen = profile or record.profile
        record = cancel_run(
            opened, record, partial(load_settings, _root_of(record), chosen, store, target_type)
        )
    if as_json:
        say_json({"id": record.id, "status": record.status, "survivors": record.survivors})
    elif record.survivors:
        say(f"Run {record.id} is {record.status}, but these jobs may still be running:")
        say(*(f"  {job}" for job in record.survivors))
    elif record.status == "cancelled" != was:
        say(f"Run {record.id} is cancelled, and nothing of it is still running.")
    else:
        say(f"Run {record.id} had already ended: {record.status}.")
    return EXIT_FAILED if record.survivors else 0
