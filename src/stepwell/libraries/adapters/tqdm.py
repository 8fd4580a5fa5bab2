"""tqdm. It only shows progress, and has a thread that watches its bars."""

from ..interface import Adapter

ADAPTER = Adapter(is_quiet=True, opens_files_in_python=True, has_harmless_threads=True)
