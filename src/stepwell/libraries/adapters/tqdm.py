"""tqdm. It only shows progress, and has a thread that watches its bars."""

from ..interface import Adapter

ADAPTER = Adapter(
    is_quiet=True,
    shows_its_files=True,
    has_harmless_threads=True,
    keeps_no_state=True,
    only_stamps=True,
)
