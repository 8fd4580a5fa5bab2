import importlib
import os

import pytest
from engines.cluster import NodeMinio
from engines.jobs import Jobs, Mailbox, choices_of
from engines.network import add_node_address

ENGINES = ["slurm", "ray", "container", "docker", "kubernetes", "azureml", "azure_batch"]


@pytest.fixture(scope="session")
def node_minio(tmp_path_factory):
    """It starts before any engine, whose bridges would pass for routes out."""
    add_node_address()
    with NodeMinio(tmp_path_factory.mktemp("node-minio")) as server:
        yield server


@pytest.fixture(scope="session", params=choices_of(ENGINES))
def engine(request, node_minio, tmp_path_factory):
    """Give each engine in turn. `engines.jobs.only_on` picks one."""
    module = importlib.import_module(f"engines.{request.param}_engine")
    with module.start(tmp_path_factory.mktemp(request.param)) as running:
        yield running


@pytest.fixture
def jobs(engine, tmp_path, monkeypatch):
    """Submit bare Python to the engine, and end what is left of it after the test."""
    for name, value in engine.env.items():
        monkeypatch.setenv(name, value)
    with Mailbox() as mailbox, Jobs(engine, tmp_path / "my 100% projé", mailbox) as jobs:
        yield jobs


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Start each engine once: pytest groups by a parameter's position, which `only_on` changes."""

    def engine_of(item):
        return getattr(item, "callspec", None) and item.callspec.params.get("engine")

    items.sort(key=lambda item: engine_of(item) or "")
    # So that engines can be tested side by side. "none" stands for the tests that take none.
    if chosen := os.environ.get("TEST_ENGINES", "").split():
        assert {*chosen} <= {*ENGINES, "none"}
        items[:] = [item for item in items if (engine_of(item) or "none") in chosen]
