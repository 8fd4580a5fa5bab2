"""SciPy. Its sparse matrices and trees rearrange themselves, which mustn't count."""

from __future__ import annotations

from typing import Any

from ..interface import Adapter, Buffer, DigestContext, Digester, Parts, Taker, Traits


class _SparseBuffer(Buffer):
    """Looks at a sparse matrix. SciPy sorts the entries as it reads them, so any order will do."""

    def state(self, value: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
        data: Any = getattr(value, "data", None)
        is_plain = getattr(getattr(data, "dtype", None), "kind", "O") in "biuf"
        bits = int(data.view(f"u{min(data.itemsize, 8)}").sum()) if is_plain else 0
        return str(value.shape), value.nnz, bits


def _tree(value: Any, context: DigestContext) -> tuple[object, ...]:
    """Split a tree without its nodes, which hold addresses and follow from the rest."""
    return type(value), Parts(value.__getstate__()[1:]), context.attributes(value)


ADAPTER = Adapter(
    classes={
        "_spbase": Traits(
            incidental=("_has_canonical_format", "_has_sorted_indices", "has_canonical_format"),
            buffer=_SparseBuffer(),
            has_shape=True,
        ),
        "cKDTree": Traits(split=_tree),
    },
    shows_its_files=True,
    path_takers=(Taker("scipy.io._fast_matrix_market", "mminfo mmread mmwrite"),),
    keeps_no_state=True,
    only_stamps=True,
)
