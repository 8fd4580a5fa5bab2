"""The Hugging Face Hub's client, through which Transformers and Datasets fill their cache."""

from ..interface import Adapter

# A variable may name a folder that holds data too, so only what the library puts there is listed.
_IN_HOME = ("hub/", "datasets/", "modules/", "xet/", "assets/", "token/", "stored_tokens/")
_IN_HUB = ("models--", "datasets--", "spaces--", ".locks/", "version.txt/")

ADAPTER = Adapter(
    caches=(
        ("XDG_CACHE_HOME", "huggingface/"),
        *(("HF_HOME", each) for each in _IN_HOME),
        *(("HF_HUB_CACHE", each) for each in _IN_HUB),
    ),
    secret_patterns=(r"\.?huggingface/(stored_)?tokens?",),
)
