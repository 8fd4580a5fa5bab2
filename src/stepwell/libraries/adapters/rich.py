"""Rich. It only decides how things are shown."""

from ..interface import Adapter

ADAPTER = Adapter(
    is_quiet=True,
    shows_its_files=True,
    keeps_no_state=True,
    only_stamps=True,
)
