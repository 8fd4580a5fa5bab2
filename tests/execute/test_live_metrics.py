from contextlib import closing

from support.projects import wait_until

from stepwell.execute import output
from stepwell.execute.messages import frame
from stepwell.store.folders import LIVE_METRICS
from stepwell.store.store import Store


def test_only_this_attempts_metrics_are_published_and_only_while_it_runs(tmp_path, monkeypatch):
    def published():
        return store.folders.live_metrics(["runs/fit"]).get("runs/fit")

    monkeypatch.setattr(output, "INTERVAL_SECONDS", 0.01)
    notes, late = tmp_path / "notes", frame(("metric", ("loss", "nan", 7), b"ours"))
    with closing(Store(str(tmp_path / "store"), tmp_path, create=True)) as store:
        store.volume.put(f"runs/fit/{LIVE_METRICS}", b'[["killed",1,null]]\n[["to')
        assert published() == [("killed", 1, None)]
        earlier = frame(("metric", ("loss", 9, None), b"another step's")) + frame(("folder", "out"))
        notes.write_bytes(earlier + frame(("metric", ("loss", 2, None), b"ours")) + late[:20])
        with closing(output.LiveMetrics(store, "runs/fit", notes, b"ours")):
            wait_until(lambda: published() == [("loss", 2, None)])
            with notes.open("ab") as file:
                file.write(late[20:])
            wait_until(lambda: published() == [("loss", 2, None), ("loss", "nan", 7)])
        assert published() is None
