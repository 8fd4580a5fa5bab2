"""Loguru. Its logger is no data, and setting it up changes no result."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(
    classes={"Logger": Traits(opaque="logger")},
    is_quiet=True,
    keeps_no_state=True,
    only_stamps=True,
)
