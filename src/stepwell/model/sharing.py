"""The calls of one pipeline have objects and random generators in common.

A plain script shares these between its calls, while each task has its own copies. These records
let Stepwell notice where that would matter. `docs/copies.md` and `docs/randomness.md` give the
rules.
"""

from msgspec import Struct

# A subject is an argument's name, or one of these prefixes and a name.
GLOBAL = "global:"
SETTING = "setting:"
CLOSURE = "closure:"  # The variable belongs to the function that the step is defined in.
# This starts the name of an origin that is an argument of the dynamic pipeline which made the call.
INHERITED = "inherited:"
# This stands for a result's own parts, where they share objects with each other.
RESULT = "<result>"

# Each process has its own copy of an object, so across processes an object goes by a mark: a few
# words on its class and shape. None stands for all the objects of a value.
Marks = list[str] | None
EMPTY = " (empty)"  # It ends the mark of a container that can't be told from others of its class.

# Generators go by name: the global ones by their modules, and all generator objects by this one.
OBJECTS = "generator objects"
# This stands for generator objects that a task has copied or pickled, but hasn't drawn from.
COPIES = "copies of generator objects"


def common_marks(one: Marks, other: Marks) -> Marks:
    """Return the marks that both have."""
    if one is None or other is None:
        return other if one is None else one
    return [mark for mark in one if mark in other]


class Hold(Struct, frozen=True, array_like=True):
    """A note that a result, or a part of one, holds objects that belong to something else."""

    part: str  # It is the `repr` of an index or a key, or "" for all of the result.
    subject: str  # The objects belong to this argument or global.
    marks: list[str]  # These are the objects.
    is_whole: bool  # The part is the subject itself, handed on.
    trains: bool = False  # The part is an optimizer, and the objects are its parameters.


class Effects(Struct, omit_defaults=True):
    """What a task did to its copies of shared objects, which its value alone doesn't tell."""

    changed: dict[str, list[str]] = {}  # It changed the objects with these marks, by subject.
    filled: list[str] = []  # The change of these subjects may be no more than a cache or a mode.
    trained: dict[str, list[str]] = {}  # The tensors with these marks got gradients, by subject.
    holds: list[Hold] = []  # Its result holds these objects of others.


class Origin(Struct, frozen=True, array_like=True):
    """An earlier argument or a global that also has objects of an argument which the body made."""

    name: str  # It names that argument or global.
    marks: Marks = None  # The two have these objects in common.
    is_whole: bool = True  # The two are the very same object.


class Seed(Struct, frozen=True, omit_defaults=True):
    """A seeded global generator, as the pipeline's body had it at one call."""

    state: str  # The generator had this state, as JSON.
    digest: str  # It identifies that state.
    is_from_body: bool = False  # The body has seeded it or drawn from it.
    round: int = 0  # The body has given it a new seed this often.
    follows_all: bool = False  # Every earlier call of that round is upstream of this one.


class Sharing(Struct, omit_defaults=True):
    """What a call has in common with the other calls of its body. Its stream follows from this."""

    seeds: dict[str, Seed] = {}  # These global generators had been seeded, by name.
    follows_all: bool = False  # Every earlier call is upstream of this one.
    shared: list[str] = []  # Other calls, or a global, hold these arguments too.
    repeat: int = 0  # This many earlier calls are written alike.


class RandomStream(Struct, frozen=True, omit_defaults=True):
    """A task's own share of the generators that it has in common with other tasks."""

    label: str = ""  # The task's numbers follow from this and from each generator's state.
    kept: tuple[str, ...] = ()  # These generators give it the plain script's numbers instead.
    shared: tuple[str, ...] = ()  # Other tasks have the generators in these arguments too.
