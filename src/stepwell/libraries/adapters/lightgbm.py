"""LightGBM. It reads models and tables in compiled code."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    path_takers=(
        Taker("lightgbm.basic", "__init__ predict save_model", "Booster"),
        Taker("lightgbm.basic", "__init__ save_binary", "Dataset"),
    ),
)
