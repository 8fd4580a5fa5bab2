"""Click. It reads the variables that a command's options name."""

from ..interface import Adapter

ADAPTER = Adapter(variable_relays=("click",), opens_files_in_python=True)
