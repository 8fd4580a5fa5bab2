"""The options that formats add to the commands that load a pipeline."""

from collections.abc import Collection
from functools import partial

import click

from stepwell.loading.formats import FormatOption, format_named
from stepwell.model.errors import UsageError
from stepwell.model.plugins import plugin_names


def format_options(taken: Collection[str]) -> dict[str, list[click.Option]]:
    """By format. A flag that two want goes to the command's own option, else to the first."""
    found: dict[str, list[click.Option]] = {}
    used = set(taken)
    for name in plugin_names("formats"):
        try:
            options = format_named(name).options
        except UsageError:  # a broken package shouldn't stand in the way of the others
            continue
        for number, option in enumerate(options):
            if flags := [flag for flag in option.flags if flag not in used]:
                used.update(flags)
                found.setdefault(name, []).append(
                    click.Option(
                        [*flags, f"{name}_{number}".replace("-", "_")],
                        multiple=True,
                        metavar=option.metavar,
                        help=option.help[:1].upper() + option.help[1:],
                        expose_value=False,
                        callback=partial(_keep, option),
                    )
                )
    return found


def _keep(option: FormatOption, ctx: click.Context, _: object, texts: tuple[str, ...]) -> None:
    if texts and option.sets_params:
        entries = (entry.strip() for text in texts for entry in text.split(","))
        ctx.params["format_params"] = [entry for entry in entries if entry]
    elif texts:
        ctx.params.setdefault("format_options", {})[option.name] = list(texts)
