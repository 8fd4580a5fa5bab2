from functools import partial

import pytest

from stepwell.filesystems.folder import FolderVolume
from stepwell.jobs.mailbox import JobMailbox, JobUpdate, Mailbox
from stepwell.jobs.outbox import Outbox
from stepwell.model.errors import DamagedError, StorageError
from stepwell.model.records import Failure, StoredFile
from stepwell.model.tasks import TaskOutcome, TaskSpec

FAILED = TaskOutcome(
    3,
    "failed",
    attempt=2,
    log=b"\xff not text\n",
    failure=Failure("error", "it broke"),
    metrics=[("loss", 0.5, 1)],
    outputs=[StoredFile("caf\udce9.txt", "ab", 2)],
)


def test_an_outcome_arrives_as_it_was_sent(tmp_path):
    mailbox = JobMailbox(FolderVolume(tmp_path), "run", "sw-fit")
    outbox = Outbox(partial(mailbox.put_update, 0), 0, JobUpdate())
    sent = [FAILED, TaskOutcome(4, "stopped", metrics=[("loss", 1, None)])]
    for outcome in sent:
        outbox.add_outcome(outcome)
    outbox.close(terminated=True)
    updates = mailbox.all_updates()
    assert [outcome for update in updates for outcome in update.outcomes] == sent
    assert updates[-1].terminated
    assert mailbox.ended_tasks() == {3}


def test_a_damaged_update_reports_no_task_as_ended(tmp_path):
    volume = FolderVolume(tmp_path)
    mailbox = JobMailbox(volume, "run", "sw-fit")
    mailbox.put_update(0, 0, JobUpdate(outcomes=[FAILED]))
    key = mailbox.update_key(0, 0)
    volume.put(key, volume.get(key).replace(b'"index":3', b'"index":5'))
    assert mailbox.ended_tasks() == set()


def test_a_record_is_there_missing_or_damaged(tmp_path):
    volume = FolderVolume(tmp_path)
    mailbox = Mailbox(volume, "box")
    mailbox.put("task", TaskSpec(7, key="abc"))
    assert mailbox.get(TaskSpec, ["task", "other"]) == [TaskSpec(7, key="abc"), None]
    volume.put("box/task", volume.get("box/task").replace(b"abc", b"abd"))
    with pytest.raises(DamagedError, match="box/task is damaged"):
        mailbox.get(TaskSpec, ["task"])
    mailbox.delete("task")
    assert mailbox.get(TaskSpec, ["task"]) == [None]


def test_a_job_that_sees_another_store_says_so(tmp_path):
    with pytest.raises(StorageError, match="can't find its work"):
        JobMailbox(FolderVolume(tmp_path), "run", "sw-fit").get_spec()
