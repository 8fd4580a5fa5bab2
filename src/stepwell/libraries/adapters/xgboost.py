"""XGBoost. It reads models and matrices in compiled code."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    setter_patterns=(r"xgboost\.config_context",),
    path_takers=(
        Taker("xgboost.core", "load_model save_model", "Booster"),
        Taker("xgboost.data", "_from_uri"),
    ),
)
