import pytest
from observe.bench import Bench, Supervisor


@pytest.fixture(scope="session")
def supervisor():
    with Supervisor() as supervisor:
        yield supervisor


def _bench(supervisor, observer, folder, monkeypatch):
    if observer == "kernel" and supervisor.obstacle:
        pytest.skip(supervisor.obstacle)
    monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
    return Bench(supervisor, observer, folder.resolve())


@pytest.fixture(params=["kernel", "python"])
def bench(request, supervisor, tmp_path, monkeypatch):
    return _bench(supervisor, request.param, tmp_path, monkeypatch)


@pytest.fixture
def traced(supervisor, tmp_path, monkeypatch):
    return _bench(supervisor, "kernel", tmp_path, monkeypatch)


@pytest.fixture
def fallback(supervisor, tmp_path, monkeypatch):
    return _bench(supervisor, "python", tmp_path, monkeypatch)
