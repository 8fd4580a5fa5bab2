"""A run has one driver at a time. Each after the first claims the next turn, atomically."""

import re
import time
from collections.abc import Iterable

from stepwell.filesystems.volume import Volume
from stepwell.model.errors import UsageError
from stepwell.model.records import RunRecord, TaskRecord
from stepwell.store.liveness import is_alive, this_driver
from stepwell.store.sealing import seal, unseal


def claim_key(folder: str, turn: int) -> str:
    return f"{folder}/driver-{turn}"


def last_turn(names: Iterable[str]) -> int:
    """From the names in a run's journal folder."""
    claims = (re.fullmatch(r"driver-(\d+)", name) for name in names)
    return max((int(each[1]) for each in claims if each), default=0)


def still_driven(run_id: str) -> UsageError:
    return UsageError(
        f"run {run_id} still has its driver", f"Follow it: stepwell logs {run_id} --follow"
    )


def claim_turn(volume: Volume, folder: str, last: int, run: RunRecord) -> int:
    """`run` must have been read after `last` was, so that no turn in between goes unnoticed."""
    claim = unseal(volume.get(claim_key(folder, last)), TaskRecord)
    # A driver claims its turn a moment before the run's record names it.
    is_starting = claim is not None and claim.driver != run.driver and is_alive(claim)
    if run.status == "running" or is_starting:
        raise still_driven(run.id)
    own = seal(TaskRecord("running", time.time(), this_driver()))
    if volume.create(claim_key(folder, last + 1), own) != own:
        raise still_driven(run.id)
    return last + 1
