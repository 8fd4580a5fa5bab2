"""The Hugging Face Hub's client, through which Transformers and Datasets fill their cache."""

from ..interface import Adapter

# A variable may name a folder that holds data too, so only what the library puts there is listed.
_IN_HOME = ("hub/", "datasets/", "modules/", "xet/", "assets/", "token/", "stored_tokens/")
_IN_HUB = ("models--", "datasets--", "spaces--", ".locks/", "version.txt/")

_HUBS = {"XDG_CACHE_HOME": "huggingface/hub/", "HF_HOME": "hub/", "HF_HUB_CACHE": ""}

ADAPTER = Adapter(
    caches=(
        ("XDG_CACHE_HOME", "huggingface/"),
        *(("HF_HOME", each) for each in _IN_HOME),
        *(("HF_HUB_CACHE", each) for each in _IN_HUB),
    ),
    secret_patterns=(r"\.?huggingface/(stored_)?tokens?",),
    only_stamps=True,
    model_caches=tuple(
        (variable, folder + kind)
        for variable, folder in _HUBS.items()
        for kind in ("models--", "datasets--")
    ),
)
