"""NetworkX. A graph caches what was computed of it."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(
    classes={"Graph": Traits(incidental=("__networkx_cache__",))},
    keeps_no_state=True,
    only_stamps=True,
)
