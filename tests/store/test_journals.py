import time

import pytest

from stepwell.model.records import DriverIdentity, TaskRecord
from stepwell.store.journals import status_so_far

HOUR = 3600


@pytest.mark.parametrize(
    ("tasks", "silence", "cancelled", "status"),
    [
        (["succeeded", "failed", "running"], 0, True, "running"),
        (["succeeded"], 5 * HOUR, False, "running"),
        (["succeeded"], 25 * HOUR, False, "interrupted"),
        (["succeeded", "running"], HOUR, False, "interrupted"),
        (["failed", "running"], HOUR, False, "failed"),
        (["failed", "cancelled"], 0, False, "cancelled"),
        (["succeeded"], 0, True, "cancelled"),
    ],
)
def test_the_status_follows_from_what_the_tasks_last_said(tasks, silence, cancelled, status):
    heard = time.time() - silence
    records = [TaskRecord(each, heard, DriverIdentity("elsewhere", 1, "")) for each in tasks]
    assert status_so_far(records, heard, cancelled) == status
