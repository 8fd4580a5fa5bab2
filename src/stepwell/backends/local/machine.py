"""What this machine has to hand out."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path


def _cgroup_numbers(*names: str) -> list[int]:
    try:
        words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
        return list(map(int, words))
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    if len(quota) == 2 and quota[0] > 0:
        return max(1, min(cores or 1, math.ceil(quota[0] / quota[1])))
    return cores or 1


def usable_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = *_cgroup_numbers("memory.max"), *_cgroup_numbers("memory/memory.limit_in_bytes")
    return min([physical, *limits])


def usable_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    with suppress(OSError):
        found = [name for name in os.listdir("/dev") if re.fullmatch(r"nvidia\d+", name)]
        return list(map(str, range(len(found))))
    return []
