"""Click. It reads the variables that a command's options name."""

from ..interface import Adapter

ADAPTER = Adapter(
    variable_relays=("click",),
    shows_its_files=True,
    keeps_no_state=True,
)
