"""What Stepwell can do on this machine."""

import platform
from pathlib import Path

import click

from stepwell.cli import options
from stepwell.cli.output import say, say_json, say_table
from stepwell.config.settings import find_runs_root, load_settings
from stepwell.engine.running import usable_cores
from stepwell.model.version import __version__
from stepwell.observe.limits import blind_spots
from stepwell.observe.supervise import choose_observer

_OBSERVERS = {
    "kernel": "sees every file and connection of a step, through ptrace and seccomp",
    "python": "the fallback, through Python's audit hooks",
}


@click.command()
@options.store_options
@options.json_option
def doctor(profile: str | None, store: str | None, as_json: bool) -> None:
    """Check the config and the store, and say which observer is in use and what it can't see.

    \b
    Example:
      stepwell doctor --profile team
    """
    settings = load_settings(find_runs_root(Path.cwd()), profile, store)
    observer, obstacle = choose_observer(settings.observe)
    why = "stepwell.yaml asks for it" if settings.observe == "python" else obstacle
    with options.opened_store(profile, store) as opened:
        facts = {
            "stepwell": __version__,
            "python": platform.python_version(),
            "root": str(settings.root),
            "store": opened.volume.url(),
            "cores": usable_cores(),
            "observer": observer,
        }
    if as_json:
        say_json(facts | {"observer_reason": why, "not_seen": blind_spots(observer)})
        return
    facts["observer"] = f"{observer} ({_OBSERVERS[observer]}{f'; {why}' if why else ''})"
    say_table([(name.capitalize(), str(fact)) for name, fact in facts.items()])
    say("", "This observer can't see:", *(f"  - {spot}" for spot in blind_spots(observer)))
