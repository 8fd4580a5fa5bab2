"""Hydra. It names its folder after the time. OmegaConf's adapter sees a user's config do that."""

from ..interface import Adapter

ADAPTER = Adapter(
    variable_relays=("hydra",),
    stamping_modules=("hydra.core.utils",),
    record_patterns=(r"/\.hydra/",),
)
