"""From a step's tags to its compute target."""

from stepwell.config.settings import CONFIG_FILE, DEFAULT_TARGET, Settings
from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.options import Options


def target_of(options: Options, settings: Settings, where: str) -> str:
    for tag in options.tags:
        if settings.known_tags and tag not in settings.known_tags:
            raise UsageError(
                f"'{options.name}' has the tag '{tag}', which {CONFIG_FILE} doesn't name",
                suggest(tag, sorted(settings.known_tags), "tags")
                + " Add a new one under `compute`, or to `plain_tags` if it routes nothing.",
                where,
            )
    routed = [tag for tag in options.tags if tag in settings.compute]
    if any(settings.compute[tag] != settings.compute[routed[0]] for tag in routed):
        raise UsageError(
            f"the tags of '{options.name}' lead to different targets: {', '.join(routed)}",
            "Keep one of them.",
            where,
        )
    return routed[0] if routed else DEFAULT_TARGET
