"""LightGBM. It reads models and tables in compiled code."""

import os
from collections.abc import Iterator

from ..interface import Adapter, Taker


def _files_beside(_dataset: object, data: object = None, *_: object, **__: object) -> Iterator[str]:
    """Yield the files that it looks for beside a table."""
    if isinstance(data, str | os.PathLike):
        for suffix in ("bin", "init", "position", "query", "weight"):
            yield f"{os.fspath(data)}.{suffix}"


ADAPTER = Adapter(
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    path_takers=(
        Taker("lightgbm.basic", "__init__ predict save_model", "Booster"),
        Taker("lightgbm.basic", "__init__ save_binary", "Dataset"),
        Taker("lightgbm.basic", "_lazy_init", "Dataset", picks=_files_beside),
    ),
)
