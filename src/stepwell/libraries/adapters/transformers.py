"""Hugging Face's Transformers. It lists its outputs to remove old shards and checkpoints."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    only_stamps=True,
    muted=(Taker("transformers.trainer_utils", "sort_checkpoints"),),
    sweepers=("save_pretrained",),
    record_patterns=(r"/training_args\.bin$",),
)
