"""Rich. It only decides how things are shown."""

from ..interface import Adapter

ADAPTER = Adapter(is_quiet=True, opens_files_in_python=True)
