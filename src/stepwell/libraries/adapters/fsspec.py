"""fsspec. Even to test whether a file exists, it copies all that a stat call has found."""

from ..interface import Adapter

ADAPTER = Adapter(
    time_askers=("checksum", "created", "info", "modified", "stat", "ukey"),
    keeps_no_state=True,
)
