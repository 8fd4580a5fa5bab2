"""Numba. It caches compiled functions."""

from ..interface import Adapter

ADAPTER = Adapter(
    caches=(("XDG_CACHE_HOME", "numba/"),),
    scratch_patterns=(r".*\.nb[ci](\.tmp\..*)?",),
    keeps_no_state=True,
    caches_files=True,
    only_stamps=True,
    shows_its_files=True,
)
