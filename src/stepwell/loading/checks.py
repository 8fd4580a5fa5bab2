"""Mistakes that can be found in a traced graph, before anything runs."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType

from stepwell.authoring.definitions import Definition
from stepwell.authoring.step import Step
from stepwell.config.settings import Settings, target_of
from stepwell.filesystems.volume import local_path
from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.graph import Graph, Node
from stepwell.model.names import suggest
from stepwell.model.urls import CLOUD_OF_SCHEME, scheme_of, without_credentials
from stepwell.model.values import REFERENCE, SOURCE_DIR, SOURCE_FILE, Value
from stepwell.store.files import require


def called(returned: object, pipeline: Definition) -> object:
    """What the body returned, unless that is a step whose brackets were forgotten."""
    if isinstance(returned, Definition):
        raise UsageError(
            f"'{pipeline.name}' returns '{returned.name}' without calling it",
            f"Write {returned.name}(...).",
            pipeline._where,
        )
    return returned


def check_tags(graph: Graph, definitions: Iterable[Definition], settings: Settings) -> None:
    """Of every step that is defined, since a dynamic pipeline may call any."""
    for each in definitions:
        target_of(each._options, settings, each._where)
    for node in graph.nodes:
        target_of(node.options, settings, node.where)


def check_sources(graph: Graph, given: Iterable[str], root: Path) -> None:
    """Data that an earlier step might yet make is left for the run to find, unless it was named."""
    named = set(given)
    for node in graph.nodes:
        try:
            for source in (part for value in node.arguments.values() for part in value.walk()):
                if source.codec in (SOURCE_FILE, SOURCE_DIR):
                    _check_source(source, root, source.location in named or not node.needs())
            if node.kind == "files" and not node.needs():
                _check_listing(node.arguments["where"], root)
        except UsageError as error:
            raise UsageError(error.message, error.hint, node.where) from None


def _check_listing(where: Value, root: Path) -> None:
    from stepwell.filesystems.patterns import Pattern, local_folder

    text = serial.loads(where.text.encode(), str) if where.text else None
    if text is not None and scheme_of(text) in ("", "file"):
        local_folder(Pattern(text), root)


def _check_source(source: Value, root: Path, must_exist: bool) -> None:
    scheme = scheme_of(source.location)
    if scheme not in ("", "file", "http", "https", *CLOUD_OF_SCHEME):
        raise UsageError(
            f"{without_credentials(source.location)} has an unknown scheme",
            "Use a path, or an s3://, az://, gs:// or https:// URL.",
        )
    if must_exist and scheme in ("", "file"):
        path = Path(os.path.normpath(local_path(source.location, root)))
        if "*" in source.location and not os.path.exists(path):
            hint = f"For the files that match, use sw.files({source.location!r})."
            raise UsageError(f"{source.location} is a pattern, not a path", hint)
        require(path, source.codec == SOURCE_DIR)


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant
    yield from (each.co_name for each in code.co_consts if isinstance(each, CodeType))


def check_refresh(
    names: Sequence[str], graph: Graph, definitions: Sequence[Definition], where: str
) -> None:
    known = [name for node in graph.nodes if node.is_step for name in (node.id, node.name)]
    possible: set[str] = set()
    if any(node.kind == "dynamic" for node in graph.nodes):
        known += sorted(each.name for each in definitions if isinstance(each, Step))
        # A dynamic body may also define or rename a step.
        bodies = (each.__wrapped__ for each in definitions if not isinstance(each, Step))
        codes = (body.__code__ for body in bodies if hasattr(body, "__code__"))
        possible = {*known, *(text for code in codes for text in _texts(code))}
    for name in names:
        if name not in known and re.sub(r"^.*\.|-\d+$", "", name) not in possible:
            raise UsageError(
                f"--refresh names '{name}', which isn't a step",
                suggest(name, known, "steps"),
                where,
            )


def cut_at(graph: Graph, until: str, where: str) -> Graph:
    """The graph up to a step, whose value becomes the result."""
    nodes = [node for node in graph.nodes if node.kind != "files"]
    chosen = [n for n in nodes if n.id == until] or [n for n in nodes if n.name == until]
    if not chosen:
        hint = suggest(until, (node.id for node in nodes), "steps")
        raise UsageError(f"--until names '{until}', which isn't a step", hint, where)
    wanted = {node.id for node in chosen}
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        if node.id in wanted or node.on_exit:
            kept.append(node)
        if node.id in wanted:
            wanted.update(node.needs())
    return Graph(kept[::-1], Value(REFERENCE, location=chosen[-1].id))
