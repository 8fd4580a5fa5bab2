"""What a task depended on besides its key."""

from msgspec import Struct

ABSENT = "absent"


class Read(Struct, frozen=True, array_like=True, order=True):
    """A fact that held when a task ran. It still holds if looking again gives the same state."""

    kind: str
    subject: str
    state: str


class Uncheckable(Struct, frozen=True, array_like=True, order=True):
    """A read that can't be looked at again, such as a connection or the date."""

    kind: str
    subject: str
