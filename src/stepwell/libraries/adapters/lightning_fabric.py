"""This is a part of Lightning, as it is also published by itself."""

from ._lightning import adapter

ADAPTER = adapter("pytorch_lightning", "lightning_fabric")
