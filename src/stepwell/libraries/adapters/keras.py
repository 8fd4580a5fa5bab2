"""Keras. It looks for a model's file before it overwrites that."""

from ..interface import Adapter, Taker, paths_given

_SAVERS = "save_model save_weights"

ADAPTER = Adapter(
    only_stamps=True,
    output_takers=(Taker("keras.src.saving.saving_api", _SAVERS, "", paths_given(1, "filepath")),),
)
