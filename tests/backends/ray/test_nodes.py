"""These parts of what runs on the nodes need Ray installed, but no cluster."""

import importlib
import os
import signal

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster():
    return importlib.import_module("stepwell.backends.ray.cluster")


def node(alive=True, labels=None, **resources):
    return {"Alive": alive, "Resources": resources, "Labels": labels or {}}


@pytest.mark.parametrize(
    ("rule", "fits"),
    [("a", True), ("b", False), ("!a", False), ("in(b,a)", True), ("!in(b,c)", True)],
)
def test_labels_select_nodes(cluster, rule, fits):
    nodes = [node(labels={"zone": "a"})]
    assert (cluster.shortage({}, {"zone": rule}, nodes, may_grow=False) is None) == fits


def test_a_job_needs_all_of_it_on_one_node(cluster):
    nodes = [node(CPU=8), node(CPU=2, GPU=1)]
    assert cluster.shortage({"CPU": 2, "GPU": 1}, {}, nodes, may_grow=False) is None
    assert cluster.shortage({"CPU": 4, "GPU": 1}, {}, nodes, may_grow=False)
    assert cluster.shortage({"CPU": 1, "GPU": 2}, {}, nodes, may_grow=False).message == (
        "no Ray node has CPU=1, GPU=2 (the most on one node is GPU=1)"
    )


def test_a_job_waits_long_only_if_a_node_may_come(cluster):
    def patience(nodes, may_grow):
        return cluster.shortage({"GPU": 1}, {}, nodes, may_grow).patience

    assert patience([node(CPU=1)], False) < 60 < patience([node(CPU=1)], True)
    assert patience([node(alive=False, GPU=1)], False) > 60


def test_a_process_gives_its_code_and_output(cluster):
    command = ["sh", "-c", 'echo "$WORD"; kill -USR1 $$']
    assert cluster.run_process(command, {"WORD": "é"}, 1, lambda: False) == (
        128 + signal.SIGUSR1,
        "é\n",
    )
    code, log = cluster.run_process([os.devnull], {}, 1, lambda: False)
    assert code == 127
    assert "can't be started" in log
