"""A server's clients are uncheckable, unless they are the step's own."""

import socket

from observe.bench import wait_until

SERVER = """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("door")
        server.listen()
        Path("open").touch()
        for _ in range({own}):
            socket.socket(socket.AF_UNIX).connect("door")
        for _ in range({own} + {others}):
            server.accept()
    os.remove("door")
"""


def serve(bench, monkeypatch, own, others):
    bench.step(SERVER.format(own=own, others=others), "import socket")
    bench.start()
    monkeypatch.chdir(bench.root)
    with socket.socket(socket.AF_UNIX) as client:
        if others:
            wait_until((bench.root / "open").exists)
            client.connect("door")
        return bench.finish()[0].uncheckable


def test_a_client_from_outside(bench, monkeypatch):
    assert serve(bench, monkeypatch, own=0, others=1) == {("incoming", "")}


def test_a_client_from_outside_among_its_own(bench, monkeypatch):
    assert serve(bench, monkeypatch, own=1, others=1) == {("incoming", "")}


def test_only_its_own_clients(bench, monkeypatch):
    assert not serve(bench, monkeypatch, own=2, others=0)
