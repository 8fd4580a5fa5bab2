"""Which objects a call has in common with others, and what a task did to its copies of them."""

from msgspec import Struct

# A subject is an argument's name, or one of these prefixes and a name.
GLOBAL = "global:"
SETTING = "setting:"
CLOSURE = "closure:"  # a variable of the function that the step is defined in
# Starts the name of an origin that is an argument of the dynamic pipeline which made the call.
INHERITED = "inherited:"
# Stands for a result's own parts, where they share objects with each other.
RESULT = "<result>"

# Each process has its own copy of an object, so across processes an object goes by a mark: a few
# words on its class and shape. None stands for all the objects of a value.
Marks = list[str] | None
EMPTY = " (empty)"  # ends the mark of a container that can't be told from others of its class


class Hold(Struct, frozen=True, array_like=True):
    """A result, or a part of one, holds objects that belong to something else."""

    part: str  # the `repr` of an index or a key, or "" for all of the result
    subject: str
    marks: list[str]
    is_whole: bool  # it is that very object, handed on
    trains: bool = False  # it is an optimizer, and they are its parameters


class Effects(Struct, omit_defaults=True):
    """What a task's result alone doesn't tell of it."""

    changed: dict[str, list[str]] = {}  # by subject, the marks of the objects that it changed
    filled: list[str] = []  # the subjects whose change may be no more than a cache or a mode
    trained: dict[str, list[str]] = {}  # by subject, the marks of the tensors that got gradients
    holds: list[Hold] = []


class Origin(Struct, frozen=True, array_like=True):
    """An earlier argument or a global that has objects of an argument that the body made."""

    name: str
    marks: Marks = None
    is_whole: bool = True


def common_marks(one: Marks, other: Marks) -> Marks:
    if one is None or other is None:
        return other if one is None else one
    return [mark for mark in one if mark in other]
