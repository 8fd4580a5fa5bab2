"""These use Ray's real autoscaler, whose provider starts nodes as processes of this machine."""

import json

import pytest
from engines.jobs import make_backend, until
from engines.ray_engine import empty_cluster

from stepwell.backends.protocol import JobRequest

HEAD_ID = "f" * 51 + "00000"  # the provider's own


def config(address):
    def kind(most, **resources):
        return {"resources": resources, "node_config": {}, "max_workers": most}

    commands = ["initialization", "setup", "head_setup", "worker_setup"]
    commands += ["head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "test",
        "max_workers": 1,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": HEAD_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            "ray.head.default": kind(0, CPU=0),
            "trainer": kind(1, CPU=1, trainer=1, object_store_memory=80_000_000),
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "upscaling_speed": 1,
        "idle_timeout_minutes": 5,
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }


@pytest.mark.long
@pytest.mark.slow
def test_a_job_waits_for_a_node_that_can_come_and_not_for_one_that_cannot(tmp_path, monkeypatch):
    with empty_cluster(tmp_path) as cluster:
        (tmp_path / "scaling.json").write_text(json.dumps(config(cluster.address)))
        env = {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        }
        cluster.add_head(f"--autoscaling-config={tmp_path / 'scaling.json'}", env=env)
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        target = {"backend": "ray", "address": cluster.address}
        backends = [make_backend(target | {"resources": {"trainer": n}}, tmp_path) for n in (1, 2)]
        try:
            handles = [
                backend.submit(JobRequest(f"job-{index}", ["-c", "pass"]))[0]
                for index, backend in enumerate(backends)
            ]
            assert "waiting for a new node" in backends[0].poll(handles)[0].message
            until(lambda: {state.phase for state in backends[0].poll(handles)} == {"ended"})
            states = backends[0].poll(handles)
            assert [state[1:3] for state in states] == [("exit", 0), ("unschedulable", 0)]
        finally:
            for backend in backends:
                backend.close()
