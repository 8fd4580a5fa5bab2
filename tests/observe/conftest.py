import pytest
from observe.bench import Bench, Keeper


@pytest.fixture(scope="session")
def keeper():
    with Keeper() as keeper:
        yield keeper


def _bench(keeper, observer, folder, monkeypatch):
    if observer == "kernel" and keeper.obstacle:
        pytest.skip(keeper.obstacle)
    monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
    return Bench(keeper, observer, folder.resolve())


@pytest.fixture(params=["kernel", "python"])
def bench(request, keeper, tmp_path, monkeypatch):
    return _bench(keeper, request.param, tmp_path, monkeypatch)


@pytest.fixture
def traced(keeper, tmp_path, monkeypatch):
    return _bench(keeper, "kernel", tmp_path, monkeypatch)


@pytest.fixture
def fallback(keeper, tmp_path, monkeypatch):
    return _bench(keeper, "python", tmp_path, monkeypatch)
