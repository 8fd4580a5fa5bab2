"""Fingerprints of all the project code and global values that something can reach."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from stepwell.fingerprint.code import functions, live, names, toplevel, unloaded
from stepwell.fingerprint.code.describe import Describer
from stepwell.fingerprint.code.facts import Facts, Kind, Link, digest_of
from stepwell.fingerprint.code.imports import follow_module_name
from stepwell.fingerprint.code.kinds import path_like
from stepwell.fingerprint.code.modules import Module, Modules
from stepwell.fingerprint.code.named import import_time_reads
from stepwell.fingerprint.code.outside import ImportReads, Outside
from stepwell.fingerprint.code.probe import Getter, Probe
from stepwell.fingerprint.project import Project
from stepwell.model.reads import ABSENT, Uncheckable

_MOST_MENTIONS = 1000
# What these lead to ran at import time, and doesn't run in the task.
_SET_UP = (Kind.EFFECTS, Kind.DRAWS, Kind.HISTORY)
# These read live objects, which may differ from one call to the next.
_LIVE = (Kind.GLOBAL, Kind.DEFINITION, Kind.NAME, Kind.MODULE)

_Reader = Callable[[Facts, Module, Any], None]
_READERS: dict[Kind, _Reader] = {
    Kind.CODE: functions.read_code,
    Kind.DEFINITION: live.read_definition,
    Kind.NAME: names.read_name,
    Kind.GLOBAL: live.read_value,
    Kind.MODULE: names.read_module,
    Kind.IMPORT: unloaded.read_import,
    Kind.EFFECTS: toplevel.read_effects,
    Kind.BINDING: toplevel.read_binding,
    Kind.HISTORY: toplevel.read_history,
    Kind.ANNOTATIONS: live.read_annotations,
    Kind.SUBCLASSES: live.read_subclasses,
    Kind.ORDER: names.read_order,
    Kind.DRAWS: toplevel.read_draws,
    Kind.SEARCH: names.read_search,
}
_READERS_OF_UNLOADED: dict[Kind, _Reader] = {
    **_READERS,
    Kind.GLOBAL: unloaded.read_statements,
    Kind.ANNOTATIONS: unloaded.read_written_annotations,
    Kind.SUBCLASSES: unloaded.read_derived_classes,
}


class CodePrint(Struct, frozen=True):
    # Digests by name, such as "code:helpers.scale" or "global:helpers.FACTOR".
    parts: dict[str, str]
    # The text of "code:" parts, for diffs.
    sources: dict[str, str]
    # Top-level modules of the libraries in use, installed or not.
    modules: frozenset[str]
    # Project modules that count whole.
    covered: frozenset[str]
    uncheckable: tuple[Uncheckable, ...]
    # Constants and global values that might be paths.
    mentioned: tuple[str, ...]
    # Open files and sockets that can be reached through globals.
    descriptors: frozenset[int]
    # The parts that are the same wherever the same objects are, with or without the script.
    comparable: frozenset[str] = frozenset()
    # Getters of the state that a task could change; None if there is state that has none.
    _watched: tuple[Getter, ...] | None = ()

    def differences(self, expected: dict[str, str], *, has_script: bool) -> list[str]:
        """Name the parts that aren't what the driver found, which may have had a script loaded."""
        names = self.comparable if has_script else self.parts
        return sorted(n for n in names if expected.get(n, self.parts[n]) != self.parts[n])

    def mutation_probe(self) -> Probe:
        """It says whether reachable state may have changed since this call."""
        return Probe(self._watched)


class CodeReader:
    """Reads each function and value once, so use one reader for one run. Not thread-safe."""

    def __init__(
        self,
        project: Project,
        *,
        conceal: Callable[[str], str],
        import_reads: ImportReads,
        state: Callable[[str, str], str],
    ) -> None:
        self._modules = Modules(project, Outside(str(project.root), import_reads, state, conceal))
        self._read: dict[Hashable, tuple[Link, Facts]] = {}
        self._passing: dict[Hashable, tuple[Link, Facts]] = {}
        self._is_altered: Callable[[Link], bool] = lambda _: False

    @contextmanager
    def altered(self, is_kept: Callable[[Any, str], bool] | None) -> Iterator[None]:
        """Read a state that lasts only for a while.

        `is_kept` says that a global of a namespace is as usual. Without it nothing is, not even
        where modules are found.
        """

        def is_altered(link: Link) -> bool:
            if is_kept and link.kind is Kind.GLOBAL and link.module.namespace is not None:
                return link.key in self._passing or not is_kept(link.module.namespace, link.subject)
            return is_kept is None or link.kind in _LIVE

        usual = self._modules, self._is_altered
        self._is_altered = is_altered
        if is_kept is None:
            self._modules = Modules(self._modules.project, self._modules.outside)
        try:
            yield
        finally:
            self._modules, self._is_altered = usual
            self._passing.clear()

    def digest(self, name: str, value: object) -> str:
        """Digest a value that no global of the project holds, with the code that it reaches."""
        facts = Facts()
        own = Describer(facts, self._modules.named("__main__"), name).digest(value)
        return digest_of(own, self._walk(facts).parts)

    def fingerprint(self, *targets: object) -> CodePrint:
        """The print of steps, functions, classes or other callables. The first one runs."""
        facts = Facts()
        for index, target in enumerate(targets):
            live.read_target(facts, self._modules, target, first=index == 0)
        facts.links += [Link(Kind.EFFECTS, module) for module in self._modules.loaded]
        return self._walk(facts)

    def fingerprint_named(self, names: Sequence[tuple[str, str]]) -> CodePrint:
        """The print of definitions given as (module, qualified name), which may be gone.

        An empty name stands for the whole module.
        """
        facts = Facts()
        for name, qualname in names:
            module = self._start_at(facts, name)
            first = qualname.partition(".")[0]
            if module.is_project and first and not module.defines(first):
                facts.parts.append((module.part("code", qualname), ABSENT))
            facts.link(Kind.NAME, module, (first,) if first.isidentifier() else ())
        return self._walk(facts)

    def fingerprint_module(self, name: str) -> CodePrint:
        """The print of a whole module, which this doesn't import."""
        facts = Facts()
        facts.link(Kind.NAME, self._start_at(facts, name), ())
        return self._walk(facts)

    def _start_at(self, facts: Facts, name: str) -> Module:
        script = self._modules.named("__main__")
        if name == script.name and script.is_project:
            return script
        module = self._modules.named(name)
        follow_module_name(facts, module, name)
        if module.is_missing:
            facts.parts.append((f"code:{name}", ABSENT))
        return module

    def _facts(self, link: Link) -> Facts:
        read = self._passing if self._is_altered(link) else self._read
        if link.key not in read:
            facts = Facts()
            readers = _READERS_OF_UNLOADED if link.module.namespace is None else _READERS
            readers[link.kind](facts, link.module, link.subject)
            facts.libraries |= self._modules.project.versioned & {link.module.name.split(".")[0]}
            read[link.key] = link, facts  # the link keeps its subject's identity from reuse
        return read[link.key][1]

    def _walk(self, start: Facts) -> CodePrint:
        visits = [_Visit(start, None, None)]
        causes: dict[Hashable, Link] = {}  # the set-up that running code leads to directly
        seen: set[Hashable] = set()
        wanted: set[Kind] = set()
        waiting: dict[Kind, list[tuple[Link, Kind | None]]] = defaultdict(list)
        for facts, _, set_up in visits:
            wanted |= facts.wants
            for link in facts.latent:
                waiting[link.kind].append((link, set_up))
            links = facts.links if set_up else facts.links + facts.step_links
            ready = [(link, set_up) for link in links]
            if wanted:
                for kind in [kind for kind in waiting if kind in wanted]:
                    ready += waiting.pop(kind)
            for link, role in ready:
                if not role and link.kind in _SET_UP:
                    role, causes[link.key] = link.kind, link
                if (key := (link.key, role)) not in seen:
                    seen.add(key)
                    visits.append(_Visit(self._facts(link), link, role))
        named = [
            part
            for kind in _SET_UP
            for part in import_time_reads(
                {link.key: (link, facts) for facts, link, role in visits if link and role is kind},
                {key: link for key, link in causes.items() if link.kind is kind},
                wanted,
            )
        ]
        return _summarise(visits, list(map(self._facts, causes.values())), named)


class _Visit(NamedTuple):
    facts: Facts
    link: Link | None
    # The kind of set-up that this code took part in at import time; None if it runs in the task.
    set_up: Kind | None


def _summarise(
    visits: list[_Visit], causes: list[Facts], named: list[tuple[str, str]]
) -> CodePrint:
    everything = [visit.facts for visit in visits]
    running = [visit.facts for visit in visits if not visit.set_up]
    # A library that was only configured is none that the step uses.
    used = [each.facts for each in visits if each.set_up in (None, Kind.HISTORY)]
    parts = [part for facts in everything for part in facts.parts] + named
    if any(facts.wants_docstrings for facts in used):
        parts += [(name, digest_of(text)) for facts in used for name, text in facts.docstrings]
    if any(facts.runs_pipelines for facts in running):
        parts += [part for facts in running for part in facts.options]
    mentioned = dict.fromkeys(path_like(text for facts in used for text in facts.strings))
    sources = _grouped(source for facts in everything for source in facts.sources)
    watching = running + causes
    watched = tuple(getter for facts in watching for getter in facts.watched)
    digests = {name: digest_of(sorted(items)) for name, items in _grouped(parts).items()}
    return CodePrint(
        parts=digests,
        sources={name: "".join(texts) for name, texts in sources.items() if name in digests},
        modules=frozenset(name for facts in used for name in facts.libraries),
        covered=frozenset(name for facts in used for name in facts.covered),
        uncheckable=tuple(sorted({each for facts in everything for each in facts.uncheckable})),
        mentioned=tuple(islice(mentioned, _MOST_MENTIONS)),
        descriptors=frozenset(number for facts in used for number in facts.descriptors),
        comparable=frozenset(digests.keys() - _of_the_script(visits) - {name for name, _ in named}),
        _watched=None if any(facts.unwatchable for facts in watching) else watched,
    )


def _of_the_script(visits: list[_Visit]) -> set[str]:
    """The parts that may depend on a script's source, which stays behind when its steps travel."""
    return {
        name
        for facts, link, _ in visits
        if link is None
        or link.kind not in (Kind.GLOBAL, Kind.DEFINITION)
        or any(each.module.is_script for each in (link, *facts.links, *facts.step_links))
        for name, _ in facts.parts
    }


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, dict[str, None]]:
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for name, item in pairs:
        groups[name][item] = None
    return dict(sorted(groups.items()))
