"""Adding to a run what its tasks have left since its driver died."""

from collections import defaultdict
from collections.abc import Iterator

from stepwell.execute.monitor.remains import Left, file_remains, recover_local
from stepwell.jobs.mailbox import mailboxes
from stepwell.model.attempts import Remains
from stepwell.model.records import RunRecord
from stepwell.store.store import Store


def recover(store: Store, run: RunRecord) -> None:
    recover_local(store, run)
    file_remains(store, run, list(_sent_by_jobs(store, run)))


def _sent_by_jobs(store: Store, run: RunRecord) -> Iterator[Left]:
    for mailbox in mailboxes(store.volume, run.id):
        step_id = mailbox.step_id()
        output: dict[int, list[bytes]] = defaultdict(list)
        for news in mailbox.all_news():
            for index, text in news.output:
                output[index].append(text)
            failed = (Remains(d.index, d.metrics, d.outputs) for d in news.done if not d.result)
            results = ((done.index, done.result) for done in news.done if done.result)
            ended = (Remains(index, result.metrics, result.outputs) for index, result in results)
            for remains in (*news.stopped, *failed, *ended):
                yield Left(step_id, remains, output[remains.index])
