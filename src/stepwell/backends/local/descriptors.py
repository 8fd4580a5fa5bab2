"""Fitting a run within the limit on open files."""

import os
import resource

from stepwell.model.errors import UsageError

_FOR_THE_DRIVER = 24
_FOR_A_SLOT = 14


def affordable_slots(wanted: int) -> int:
    """How many steps can run at once. Raises if not even one can."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return wanted
    needed = len(os.listdir("/dev/fd")) + _FOR_THE_DRIVER
    if limit < needed + _FOR_A_SLOT:
        raise UsageError(
            f"a process may open only {limit} files here, and a run needs {needed + _FOR_A_SLOT}",
            "Raise the limit, as with `ulimit -n 1024`.",
        )
    return min(wanted, (limit - needed) // _FOR_A_SLOT)
