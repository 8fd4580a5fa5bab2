"""This surrounds container engines, so that they leave nothing on the machine."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from engines.base import NODE_ADDRESS

ADMIN_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def pod_network(bridge: str, subnet: str, folder: Path) -> dict:
    """Give CNI settings for a network from which only `NODE_ADDRESS` can be reached."""
    addresses = {
        "type": "host-local",
        "dataDir": str(folder / "addresses"),
        "ranges": [[{"subnet": subnet}]],
        "routes": [{"dst": f"{NODE_ADDRESS}/32"}],
    }
    plugin = {"type": "bridge", "bridge": bridge, "isGateway": True, "ipam": addresses}
    return {"cniVersion": "0.4.0", "name": "stepwell", "plugins": [plugin]}


@contextmanager
def removing_bridge(name: str) -> Iterator[None]:
    try:
        yield
    finally:
        subprocess.run(
            ["ip", "link", "delete", name], env={"PATH": ADMIN_PATH}, capture_output=True
        )


@contextmanager
def emptied(*folders: str) -> Iterator[None]:
    """Cover each folder with an empty one, in the tests' own mount namespace."""
    if b"\0isolated\0" not in Path("/proc/1/cmdline").read_bytes():
        raise RuntimeError("Mounts may be the machine's. Run this under tests/servers/isolated.sh.")
    with ExitStack() as stack:
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        yield


@contextmanager
def running(command: list[str], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    with log.open("wb") as out, subprocess.Popen(command, env=env, stdout=out, stderr=out) as child:
        try:
            yield child
        finally:
            child.terminate()
