"""Hugging Face's Transformers. It lists its outputs to remove old shards and checkpoints."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    only_stamps=True,
    # A chat template puts the date and the docstrings of tools into a prompt.
    relays=("transformers.utils.chat_template_utils",),
    muted=(Taker("transformers.trainer_utils", "sort_checkpoints"),),
    sweepers=("save_pretrained",),
    record_patterns=(r"/training_args\.bin$",),
)
