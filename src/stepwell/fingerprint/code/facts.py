"""The graph that a fingerprint walks: each node is a link, and reading it gives facts."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from blake3 import blake3

from stepwell.model.reads import Uncheckable

if TYPE_CHECKING:
    from stepwell.fingerprint.code.modules import Module


def digest_of(*items: object) -> str:
    """Digest strings, numbers and nested tuples or lists of them."""
    return blake3(ascii(items).encode()).hexdigest()


class Kind(IntEnum):
    """What a link points at, within its module. As integers, they are quick to hash."""

    CODE = auto()  # the body of one function
    DEFINITION = auto()  # a live function or class that its name leads to
    NAME = auto()  # a name, and the attributes that are taken from it
    GLOBAL = auto()  # the value of a name
    MODULE = auto()  # every name
    IMPORT = auto()  # what importing it does, when it isn't loaded yet
    EFFECTS = auto()  # what importing it did to libraries
    BINDING = auto()  # the statements that bind a name
    HISTORY = auto()  # all statements that shaped a name's value, which can't be digested
    ANNOTATIONS = auto()
    SUBCLASSES = auto()
    ORDER = auto()  # the order of a class's members
    DRAWS = auto()  # what importing it took from a shared random generator
    SEARCH = auto()  # an import that can only succeed once sys.path has changed


class Link(NamedTuple):
    kind: Kind
    module: Module
    subject: Any = ""

    @property
    def key(self) -> Hashable:
        # By identity: the user's objects may compare in any way, and equal code isn't the same.
        plain = type(self.subject) in (str, tuple)
        return self.kind, self.module, self.subject if plain else id(self.subject)


class Facts:
    """What one node adds to a fingerprint."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, str]] = []
        self.sources: list[tuple[str, str]] = []
        self.links: list[Link] = []
        self.libraries: set[str] = set()
        self.covered: set[str] = set()
        self.uncheckable: set[Uncheckable] = set()
        self.strings: list[str] = []
        self.descriptors: set[int] = set()
        self.reads_environment = False
        # Steps and pipelines are followed from running code, but not from set-up statements.
        self.step_links: list[Link] = []
        # These count only when some reachable code looks at such things.
        self.docstrings: list[tuple[str, str]] = []
        self.options: list[tuple[str, str]] = []  # of steps, for code that calls `sw.run`
        self.runs_pipelines = False
        self.latent: list[Link] = []
        self.wants: set[Kind] = set()
        self.wants_docstrings = False
        # Getters of state that a task could change, and whether there is more that has none.
        self.watched: list[Callable[[], object]] = []
        self.unwatchable = False

    def link(self, kind: Kind, module: Module, subject: object = "") -> None:
        self.links.append(Link(kind, module, subject))
