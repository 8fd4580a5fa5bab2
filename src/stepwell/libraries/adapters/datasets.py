"""Hugging Face's Datasets. It doesn't open a file whose rows are in its cache."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    only_stamps=True,
    muted=(Taker("datasets.load", "increase_load_count"),),  # It only reports a use to the hub.
    input_takers=(Taker("datasets.data_files", "_get_single_origin_metadata"),),
)
