"""CatBoost. Each training writes its logs over those of the last."""

from collections.abc import Iterator
from typing import Any

from ..interface import Adapter, Taker

_MODELS = ("", "Classifier", "Ranker", "Regressor")


def _logs(model: Any, *_: object, **options: object) -> Iterator[str]:
    """Yield the folder of the logs, unless it may hold a snapshot to go on from."""
    given = model.get_params() | options
    if not given.get("save_snapshot"):
        yield str(given.get("train_dir") or "catboost_info")


ADAPTER = Adapter(
    only_stamps=True,
    output_takers=tuple(Taker("catboost.core", "fit", f"CatBoost{e}", _logs) for e in _MODELS),
)
