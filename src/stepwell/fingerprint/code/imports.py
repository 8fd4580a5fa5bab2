"""From import statements to the modules and libraries that they bring in."""

import re
import sys
from collections.abc import Iterable

from stepwell.fingerprint.code.bytecode import Chain, Import
from stepwell.fingerprint.code.facts import Facts, Kind, Link
from stepwell.fingerprint.code.modules import Module

_NO_LIBRARY = ("stepwell", "__main__", "")
# These make prompts, schemas or parsers of the docstrings and annotations that they are handed.
_DESCRIBING_LIBRARIES = re.compile(
    r"anthropic|autogen.*|crewai|docopt|dspy|instructor|langchain.*|langgraph|litellm|llama_index"
    r"|ollama|openai|outlines|ply|pydantic_ai|smolagents"
)


def follow_import(facts: Facts, module: Module, statement: Import, uses: Iterable[Chain]) -> None:
    """Link what an import statement does, and the given attributes of the name that it binds."""
    name = module.absolute(statement)
    top, *below = name.split(".")
    target = follow_module_name(facts, module, name)
    if target is None:
        facts.latent += [Link(Kind.SEARCH, module, (statement, rest)) for rest in [None, *uses]]
        return
    if statement.name and target.is_project and (inner := target.submodule(statement.name)):
        facts.link(Kind.IMPORT, inner)
    for rest in uses:
        if statement.top_only:
            facts.link(Kind.NAME, module.modules.named(top), rest)
            if rest == tuple(below[: len(rest)]):
                facts.link(Kind.NAME, target, ())
        else:
            facts.link(Kind.NAME, target, (statement.name, *rest) if statement.name else rest)


def follow_module_name(facts: Facts, module: Module, name: str) -> Module | None:
    """Link the import of a module and its parents. Gives None if its top package isn't there."""
    names = name.split(".")
    for count in range(1, len(names) + 1):
        target = module.modules.named(".".join(names[:count]))
        if not target.is_project:
            note_library(facts, target)
            return None if count == 1 and target.is_missing else target
        facts.link(Kind.IMPORT, target)
    return target


def note_library(facts: Facts, module: Module) -> None:
    package = module.name.partition(".")[0]
    below_project = module.name != package and module.modules.named(package).is_project
    if package not in _NO_LIBRARY and package not in sys.stdlib_module_names and not below_project:
        facts.libraries.add(package)
        if _DESCRIBING_LIBRARIES.fullmatch(package):
            facts.wants_docstrings = True
            facts.wants.add(Kind.ANNOTATIONS)
