"""This is the address that engines and their jobs use for this machine."""

import os
import subprocess

from engines.base import NODE_ADDRESS
from servers.processes import require_isolation


def add_node_address() -> None:
    """Give the tests' network namespace `NODE_ADDRESS`, unless it has it."""
    if _ip("-brief", "address", "show", "to", NODE_ADDRESS):
        return
    require_isolation()
    # Not on the loopback device, which resolvers take for having no network. A lone address adds
    # no route, so the namespace still passes for isolated.
    _ip("link", "add", "node0", "type", "veth", "peer", "name", "node1")
    _ip("address", "add", f"{NODE_ADDRESS}/32", "dev", "node0")
    _ip("link", "set", "node0", "up")
    _ip("link", "set", "node1", "up")


def _ip(*arguments: str) -> str:
    env = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    return subprocess.check_output(["ip", *arguments], env=env, text=True)
