"""Keeping a task within the cores and GPUs that it was given."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from stepwell.observe.variables import GPUS, POOLS


def resource_variables(
    threads: int | None, gpus: Sequence[str], chosen: Mapping[str, str]
) -> dict[str, str]:
    """A pool that the user has sized, in `chosen`, stays as it is."""
    variables = {GPUS: ",".join(gpus)} if gpus else {}
    if threads and "OMP_NUM_THREADS" not in chosen:
        variables |= {name: str(threads) for name in POOLS if name not in chosen}
    return variables


def is_granted(variable: str, resources: Mapping[str, object]) -> bool:
    """Whether it only tells a step its resources, which are no part of what the step reads."""
    if variable in POOLS:
        return variable not in os.environ or "cpus" in resources
    return variable == GPUS and "gpus" in resources


@cache
def loaded_pools() -> Any:
    """Slow to find, so do it once before forking."""
    if not sys.modules.keys() & {"numpy", "torch"}:
        return None
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def apply_variables(variables: Mapping[str, str]) -> None:
    """Libraries that are already loaded have read theirs, and are told directly."""
    os.environ.update(variables)
    threads = variables.get("OMP_NUM_THREADS", "")
    if threads.isdigit() and (pools := loaded_pools()):
        blas = variables.keys() >= {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}
        pools.limit(limits=int(threads), user_api=None if blas else "openmp")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(int(threads))
