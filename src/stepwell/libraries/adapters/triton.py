"""Triton. It caches compiled kernels."""

from ..interface import Adapter

ADAPTER = Adapter(
    caches=(("HOME", ".triton/"), ("TRITON_HOME", ".triton/")),
    only_stamps=True,
)
