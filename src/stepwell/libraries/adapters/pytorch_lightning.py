"""This is a part of Lightning, as it is also published by itself."""

from ..interface import Adapter
from ._lightning import adapter

ADAPTER = Adapter(
    **vars(adapter("pytorch_lightning", "lightning_fabric")),
    relaunchers=("pytorch_lightning.strategies.launchers",),
)
