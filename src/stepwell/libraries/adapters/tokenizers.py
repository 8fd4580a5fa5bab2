"""Hugging Face's tokenizers. They read their files in compiled code."""

from ..interface import Adapter, Taker

_MODELS = ("BPE", "WordLevel", "WordPiece")
_READY_MADE = ("BertWordPiece", "ByteLevelBPE", "CharBPE", "SentencePieceBPE")

ADAPTER = Adapter(
    keeps_no_state=True,
    shows_its_files=True,
    path_takers=(
        Taker("tokenizers", "from_file save train", "Tokenizer"),
        *(Taker("tokenizers.models", "from_file read_file", each) for each in _MODELS),
        *(Taker("tokenizers.implementations", "__init__", f"{e}Tokenizer") for e in _READY_MADE),
    ),
)
