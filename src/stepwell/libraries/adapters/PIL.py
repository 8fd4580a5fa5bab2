"""Pillow. It opens images through Python, and fonts through FreeType."""

from ..interface import Adapter, Taker, paths_given

ADAPTER = Adapter(
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    output_takers=(Taker("PIL.Image", "save", "Image", paths_given(1, "fp")),),
    path_takers=(Taker("PIL.ImageFont", "__init__", "FreeTypeFont"),),
)
