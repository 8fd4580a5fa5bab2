"""attrs. It writes methods from a class's fields, and bakes a hash of this process into them."""

from ..interface import Adapter

ADAPTER = Adapter(
    instance_caches=("_attrs_cached_hash",),
    field_tables=("__attrs_attrs__",),
    generated_files=("<attrs",),
    keeps_no_state=True,
)
