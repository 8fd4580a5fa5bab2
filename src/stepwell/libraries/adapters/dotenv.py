"""python-dotenv. It fills in `${NAME}` from a copy of the environment."""

from ..interface import Adapter, VariableReader

ADAPTER = Adapter(
    is_quiet=True,
    variable_relays=("dotenv",),
    variable_readers=(
        VariableReader("dotenv.variables", "Variable", "resolve", lambda each: [each.name]),
    ),
)
