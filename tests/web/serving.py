"""These helpers start the real server in a thread, ask it, and write runs without running any."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

from stepwell.model.records import DriverIdentity, RunRecord, StepRecord
from stepwell.store.store import Store
from stepwell.web import server


class Client:
    """Sends requests to the server under test, without altering their paths as a browser would."""

    def __init__(self, url):
        self.url = url.rstrip("/")

    def request(self, path, method="GET", headers=None, **query):
        address = self.url.removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            target = f"{path}?{urlencode(query, doseq=True)}" if query else path
            connection.request(method, target, headers=headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response

    def api(self, name, code=200, **query):
        response = self.request(f"/api/{name}", **query)
        assert response.status == code, response.body
        return json.loads(response.body)


@contextmanager
def serving(where):
    with closing(Store(str(where), Path(), create=False)) as store, server.listen(0, 0) as listener:
        running = server.make_server(store)
        thread = threading.Thread(target=running.run, args=([listener],))
        client = Client(server.url_of(listener))
        thread.start()
        try:
            yield client
        finally:
            running.should_exit = True
            thread.join()


def step(step_id, status="ran", metrics=None, **fields):
    points = {"": [(name, value, None) for name, value in metrics.items()]} if metrics else {}
    fields = {"folder": f"runs/{step_id}"} | fields
    return StepRecord(step_id, step_id, status, "__default__", metrics=points, **fields)


def write_run(store, number, steps=(), params=None, **fields):
    """Write a run whose id is the number in twelve digits. A higher one started later."""
    started = 1_700_000_000 + 60 * number
    usual = {"status": "succeeded", "experiment": "main", "finished": started + 1}
    run = RunRecord(
        id=f"{number:012}",
        pipeline="main",
        started=started,
        heartbeat=started,
        driver=DriverIdentity("elsewhere", 1, ""),
        params={name: json.dumps(value) for name, value in (params or {}).items()},
        **usual | fields,
    )
    with closing(store.journals.begin(run)) as journal:
        for each in steps:
            journal.append(each)
    return run
