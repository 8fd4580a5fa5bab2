"""Safetensors. It maps its files in compiled code."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    keeps_no_state=True,
    shows_its_files=True,
    path_takers=(Taker("safetensors", "safe_open serialize_file"),),
)
