"""Which random numbers a task draws. `docs/pipelines.md` states the rule."""

from msgspec import Struct

# Generators go by name: the global ones by their modules, and all generator objects by this one.
OBJECTS = "generator objects"
# Stands for generator objects that a task has copied or pickled, but hasn't drawn from.
COPIES = "copies of generator objects"


class Seed(Struct, frozen=True, omit_defaults=True):
    """A seeded global generator, as the pipeline's body had it at one call."""

    state: str  # as JSON
    digest: str
    is_from_body: bool = False  # the body has seeded it or drawn from it
    round: int = 0  # how often the body has given it a new seed
    follows_all: bool = False  # every earlier call of that round is upstream of this one


class Sharing(Struct, omit_defaults=True):
    """What a call has in common with the other calls of its pipeline's body."""

    seeds: dict[str, Seed] = {}
    follows_all: bool = False  # every earlier call is upstream of this one
    shared: list[str] = []  # the arguments that other calls, or a global, hold too
    repeat: int = 0  # how many earlier calls are written alike


class Stream(Struct, frozen=True, omit_defaults=True):
    """A task's own share of the generators that it has in common with other tasks."""

    label: str = ""  # its numbers follow from this and from each generator's state
    kept: tuple[str, ...] = ()  # the generators that give it the plain script's numbers instead
    shared: tuple[str, ...] = ()  # the arguments whose generators other tasks have too
