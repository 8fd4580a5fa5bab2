"""Lightning. It numbers its folders and checkpoints, so that it never overwrites one."""

from ..interface import Adapter
from ._lightning import adapter

ADAPTER = Adapter(
    **vars(adapter("lightning.pytorch", "lightning.fabric")),
    relaunchers=("lightning.pytorch.strategies.launchers", "lightning.fabric.strategies.launchers"),
    numbered_patterns=(r"/version_\d+/", r"\.ckpt$"),
    record_patterns=(r"\.ckpt$",),
)
