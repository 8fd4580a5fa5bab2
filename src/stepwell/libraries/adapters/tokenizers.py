"""Hugging Face's tokenizers. They read their files in compiled code."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    keeps_no_state=True,
    shows_its_files=True,
    path_takers=(Taker("tokenizers", "from_file save train", "Tokenizer"),),
)
