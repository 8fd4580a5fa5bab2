"""This runs podman, with its storage and all its state in a folder of its own."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from engines.base import Engine
from engines.images import PYTHON_IMAGE, SHELL_IMAGE, Image, python_image, shell_image
from engines.network import add_node_address
from engines.sandbox import emptied, pod_network, removing_bridge
from servers.processes import require_isolation

__all__ = ["PYTHON_IMAGE", "SHELL_IMAGE", "client", "described", "load", "start"]


def client(engine: Engine) -> Callable[..., str]:
    """Give a function that runs `podman` or `docker`, and returns what it printed."""

    def run(*arguments: str, feed: bytes = b"") -> str:
        command = [engine.target["engine"], *arguments]
        done = subprocess.run(command, env=os.environ | engine.env, input=feed, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    return run


def load(engine: Engine, image: Image, name: str) -> None:
    client(engine)("load", "--quiet", feed=image.archive(name))


@contextmanager
def described(
    name: str, program: str, env: dict[str, str], submitted: Callable[[], int]
) -> Iterator[Engine]:
    """Give a running engine its images, and take its containers away afterwards."""
    engine = Engine(
        name,
        target={"backend": "local", "engine": program, "image": PYTHON_IMAGE},
        env=env,
        submitted=submitted,
        active=lambda: len(client(engine)("ps", "--quiet").split()),
        can={"memory": {"memory": "300Mi"}, "image": {"image": "localhost/no-such-image:1"}},
    )
    load(engine, shell_image(), SHELL_IMAGE)
    load(engine, python_image(), PYTHON_IMAGE)
    try:
        yield engine
    finally:
        if left := client(engine)("ps", "--all", "--quiet").split():
            client(engine)("rm", "--force", *left)


@contextmanager
def start(folder: Path) -> Iterator[Engine]:
    require_isolation()
    add_node_address()
    events = folder / "events.log"
    (folder / "containers.conf").write_text(f"""
        [containers]
        default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
        default_sysctls = []
        [network]
        network_backend = "cni"
        network_config_dir = "{folder}/networks"
        default_network = "stepwell"
        [engine]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        events_logfile_path = "{events}"
        events_logfile_max_size = "0"
        lock_type = "file"
        runtime = "runc"
        tmp_dir = "{folder}/tmp"
    """)
    (folder / "storage.conf").write_text(f"""
        [storage]
        driver = "overlay"
        graphroot = "{folder}/storage"
        runroot = "/run/containers"
    """)
    (folder / "registries.conf").touch()
    (folder / "auth.json").write_text("{}")
    (folder / "networks").mkdir()
    network = pod_network("podman0", "10.203.0.0/24", folder)
    (folder / "networks/stepwell.conflist").write_text(json.dumps(network))
    env = {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
        "REGISTRY_AUTH_FILE": str(folder / "auth.json"),
    }

    def submitted() -> int:
        lines = map(json.loads, events.read_text().splitlines())
        return sum((line["Type"], line["Status"]) == ("container", "create") for line in lines)

    with (
        emptied("/run", "/var/lib/cni", "/var/lib/containers"),
        removing_bridge("podman0"),
        described("container", "podman", env, submitted) as engine,
    ):
        yield engine
