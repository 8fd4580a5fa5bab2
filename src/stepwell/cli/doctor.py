"""What Stepwell can do on this machine."""

import platform
from pathlib import Path

import click

from stepwell.backends.local.machine import usable_cores
from stepwell.backends.registry import target_type
from stepwell.cli import options
from stepwell.cli.main import EXIT_FAILED
from stepwell.cli.output import say, say_json, say_table
from stepwell.config.settings import find_runs_root, load_settings
from stepwell.jobs.targets import place_of
from stepwell.model.durations import to_seconds
from stepwell.model.version import __version__
from stepwell.observe.limits import blind_spots
from stepwell.observe.supervise import choose_observer
from stepwell.runner.probe import probe

_LEAST_SECONDS = 1
_OBSERVERS = {
    "kernel": "sees every file and connection of a step, through ptrace and seccomp",
    "python": "the fallback, through Python's audit hooks",
}


@click.command()
@click.option(
    "--timeout", default="15m", metavar="TIME", help="How long to try each target. Default: 15m."
)
@options.store_options
@options.json_option
def doctor(timeout: str, profile: str | None, store: str | None, as_json: bool) -> int:
    """Try each target with a tiny task, and say which observer is in use and what it can't see.

    \b
    Example:
      stepwell doctor --profile team
    """
    settings = load_settings(find_runs_root(Path.cwd()), profile, store, target_type)
    observer, obstacle = choose_observer(settings.observe)
    why = "stepwell.yaml asks for it" if settings.observe == "python" else obstacle
    seconds = max(to_seconds(timeout, "--timeout"), _LEAST_SECONDS)
    probed = [probe(name, settings, seconds) for name in settings.compute]
    status = 0 if all(each.ok for each in probed) else EXIT_FAILED
    facts = {
        "stepwell": __version__,
        "python": platform.python_version(),
        "root": str(settings.root),
        "store": place_of(settings).store,
        "cores": usable_cores(),
        "observer": observer,
    }
    if as_json:
        targets = [each._asdict() for each in probed]
        say_json(
            facts | {"observer_reason": why, "not_seen": blind_spots(observer), "targets": targets}
        )
        return status
    facts["observer"] = f"{observer} ({_OBSERVERS[observer]}{f'; {why}' if why else ''})"
    say_table([(name.capitalize(), str(fact)) for name, fact in facts.items()])
    say("", "Targets:")
    say_table([(f"  {e.target}", e.backend, "ok" if e.ok else "failed", e.message) for e in probed])
    say(*(f"  {each.target}: {each.hint}" for each in probed if each.hint))
    say("", "This observer can't see:", *(f"  - {spot}" for spot in blind_spots(observer)))
    return status
