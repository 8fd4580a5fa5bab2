"""The variables and files that set-up code names, in case its reads weren't seen."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from stepwell.fingerprint.code.facts import Facts, Kind, Link
from stepwell.fingerprint.code.toplevel import TOP_LEVEL


def import_time_reads(
    nodes: Mapping[Hashable, tuple[Link, Facts]], causes: Mapping[Hashable, Link], wanted: set[Kind]
) -> Iterator[tuple[str, str]]:
    """A part for each cause and each thing that it leads to. The causes are of one kind.

    The search goes backwards, since a large project has many causes and names few things.
    """
    loaded = {key: cause for key, cause in causes.items() if cause.module.namespace is not None}
    if not loaded:
        return
    is_history = next(iter(loaded.values())).kind is Kind.HISTORY
    namers: dict[str, list[Hashable]] = defaultdict(list)
    for key, (link, facts) in nodes.items():
        for digest in _named(link, facts, is_history):
            namers[digest].append(key)
    users: dict[Hashable, list[Hashable]] = defaultdict(list)
    for key, (_, facts) in nodes.items() if namers else ():
        for link in facts.links + [each for each in facts.latent if each.kind in wanted]:
            users[link.key].append(key)
    for digest, pending in namers.items():
        reached = set(pending)
        for key in pending:
            pending += (fresh := set(users[key]) - reached)
            reached |= fresh
        for cause in (loaded[key] for key in reached & loaded.keys()):
            name = ("global", cause.subject) if is_history else ("code", TOP_LEVEL)
            yield cause.module.part(*name), digest


def _named(link: Link, facts: Facts, is_history: bool) -> list[str]:
    outside = link.module.modules.outside
    digests = outside.named_variables(facts.strings) if facts.reads_environment else []
    if is_history or link.kind in (Kind.EFFECTS, Kind.CODE):
        digests += outside.named_files(facts.strings, link.module.path)
    return digests
