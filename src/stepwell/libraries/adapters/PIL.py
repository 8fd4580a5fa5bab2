"""Pillow. It opens images through Python, and fonts through FreeType."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    path_takers=(Taker("PIL.ImageFont", "__init__", "FreeTypeFont"),),
)
