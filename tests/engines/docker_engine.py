"""This runs a Docker daemon of the tests' own, on a socket in their folder."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engines.base import Engine
from engines.container_engine import described
from engines.jobs import until
from engines.network import add_node_address
from engines.sandbox import ADMIN_PATH, emptied, removing_bridge, running
from servers.processes import require_isolation


@contextmanager
def start(folder: Path) -> Iterator[Engine]:
    require_isolation()
    add_node_address()
    env = {"DOCKER_HOST": f"unix://{folder}/docker.sock", "DOCKER_CONFIG": str(folder / "client")}
    (folder / "daemon.json").write_text("{}")
    daemon = [
        *("dockerd", f"--host={env['DOCKER_HOST']}", f"--config-file={folder}/daemon.json"),
        *(f"--data-root={folder}/data", "--bip=10.204.0.1/24", "--default-ulimit=nofile=4096"),
        *("--iptables=false", "--ip-masq=false", "--ip-forward=false", "--oom-score-adjust=0"),
    ]
    log = folder / "daemon.log"

    def answers() -> bool:
        assert process.poll() is None, log.read_text()
        asked = subprocess.run(["docker", "ps"], env=os.environ | env, capture_output=True)
        return asked.returncode == 0

    def submitted() -> int:
        """The daemon remembers only its latest events, so they are counted as they come."""
        time.sleep(0.2)
        return len(events.read_text().splitlines())

    events = folder / "events.log"
    watch = ["docker", "events", "--since=1", "--filter=type=container", "--filter=event=create"]
    with (
        emptied("/run", "/etc/docker"),
        removing_bridge("docker0"),
        running(daemon, {"PATH": ADMIN_PATH}, log) as process,
    ):
        until(answers)
        with (
            running(watch, os.environ | env, events),
            described("docker", "docker", env, submitted) as engine,
        ):
            yield engine
