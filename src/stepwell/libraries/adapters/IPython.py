"""IPython, and the Jupyter kernels that run it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..interface import Adapter, Notebook


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


class _Jupyter(Notebook):
    """A Jupyter notebook, whose kernel shows things through its shell's display publisher."""

    def is_running(self) -> bool:
        return "ipykernel" in sys.modules and hasattr(_shell(), "kernel")

    def show(self, data: Mapping[str, Any]) -> None:
        _shell().display_pub.publish(data)

    def divert(self, keep: Callable[[Mapping[str, Any]], None]) -> None:
        _shell().display_pub.publish = lambda data, *_, **__: keep(data)
        _shell().display_pub.clear_output = lambda wait=False: None


def _cells(namespace: Mapping[str, Any]) -> Sequence[str]:
    history = namespace.get("_ih")
    return history if isinstance(history, list) else ()


ADAPTER = Adapter(
    is_quiet=True,
    # All kernels write each cell to this history.
    bookkeeping_patterns=(r"/history\.sqlite[^/]*$",),
    has_harmless_threads=True,
    notebooks=(_Jupyter(),),
    shell_names=(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|open|get_ipython|__\w+__",),
    cell_readers=(_cells,),
    only_stamps=True,
)
