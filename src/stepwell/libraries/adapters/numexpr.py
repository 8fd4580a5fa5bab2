"""NumExpr. It has a thread pool of its own."""

from ..interface import Adapter

ADAPTER = Adapter(
    pool_variables=("NUMEXPR_NUM_THREADS",),
    keeps_no_state=True,
    only_stamps=True,
)
