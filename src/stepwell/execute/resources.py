"""Keeps a task within the cores and GPUs that it was given."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from stepwell.libraries import all_facts, loaded_adapters
from stepwell.libraries.families import BLAS_VARIABLES, OPENMP_VARIABLE
from stepwell.observe.machine import GPUS


def resource_variables(
    threads: int | None, gpus: Sequence[str], chosen: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that grant these resources, but for pools that the user has sized."""
    variables = {GPUS: ",".join(gpus)} if gpus else {}
    if threads and OPENMP_VARIABLE not in chosen:
        unsized = (name for name in all_facts("pool_variables") if name not in chosen)
        variables |= dict.fromkeys(unsized, str(threads))
    return variables


@cache
def loaded_pools() -> Any:
    """Find the native thread pools. That is slow, so call it once before forking."""
    if not any(each.loads_native_pools for each in loaded_adapters().values()):
        return None
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def apply_variables(variables: Mapping[str, str]) -> None:
    """Set the variables, and tell the libraries directly that have read theirs already."""
    os.environ.update(variables)
    threads = variables.get(OPENMP_VARIABLE, "")
    if threads.isdigit() and (pools := loaded_pools()):
        blas = variables.keys() >= BLAS_VARIABLES
        pools.limit(limits=int(threads), user_api=None if blas else "openmp")
        for adapter in loaded_adapters().values():
            if adapter.limit_threads:
                adapter.limit_threads(int(threads))
