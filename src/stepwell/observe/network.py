"""This module tells a task's connections among its own processes from those that lead out."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec import Struct

from stepwell.model.reads import CONNECTION, INCOMING, Uncheckable

_FIRST_PASSING_PORT = 32768  # Linux gives out ports from here on.
_LOCAL = r"localhost|127\.[\d.]+|0\.0\.0\.0|::1?|"
# These lead to name services, system logs and GPU drivers, which are no source of data. A resolver
# "connects" to port 0 to rank addresses.
_SERVICES = (
    r".*:(0|53)|/dev/log|(/var)?/run/(nscd|systemd|nvidia-persistenced|avahi-daemon|uuidd)/.*"
    r"|/var/lib/sss/.*|.*/nvidia-mps/.*|@cuda-.*"
)


class Traffic(Struct, dict=True):
    """This is what a task has done on the network, on one machine."""

    connections: list[str] = []
    accepts: list[bool] = []  # Each says whether a connection has really come in.
    listening: set[str] = set()  # A port is spelled `:80`.
    addresses: list[str] = []  # The machine has these. They are looked up only if they matter.

    @cached_property
    def hosts(self) -> Collection[str]:
        return self.addresses or own_addresses()


def is_service(address: str) -> bool:
    """Tell whether an address is that of a system service, which is no source of data."""
    return re.fullmatch(_SERVICES, address) is not None


def own_addresses() -> list[str]:
    """List this machine's name and addresses."""
    from socket import AF_INET6, inet_ntop

    found = [os.uname().nodename]
    with suppress(OSError), open("/proc/net/fib_trie") as table:
        found += re.findall(r"-- ([\d.]+)\n(?: +/.*\n)*? +/32 host LOCAL", table.read())
    with suppress(OSError), open("/proc/net/if_inet6") as table:
        found += (inet_ntop(AF_INET6, bytes.fromhex(line[:32])) for line in table)
    return list(dict.fromkeys(found))


def doubts(nodes: Sequence[Traffic]) -> set[Uncheckable]:
    """Name the connections that went beyond the task, in either direction."""
    made = [(node, each) for node in nodes for each in node.connections if not is_service(each)]
    outward = [each for node, each in made if not _stays_inside(each, node, nodes)]
    found = set(map(CONNECTION.of, outward))
    # The task's own clients explain as many connections as they have made.
    own, accepts = len(made) - len(outward), [each for node in nodes for each in node.accepts]
    return found | ({INCOMING.of("")} if sum(accepts) > own or (accepts and not own) else set())


def may_be_of_nodes(doubt: Uncheckable) -> bool:
    """Tell whether an unfinished task's other nodes, which can't be asked, may explain a doubt."""
    from ipaddress import ip_address

    host, _, port = doubt.subject.rpartition(":")
    if doubt.kind != CONNECTION.name or not port.isdecimal():
        return doubt.kind == INCOMING.name
    with suppress(ValueError):
        return int(port) >= _FIRST_PASSING_PORT and not ip_address(host.strip("[]")).is_global
    return False


def _stays_inside(address: str, origin: Traffic, nodes: Sequence[Traffic]) -> bool:
    host, colon, port = address.rpartition(":")
    host = host.strip("[]").removeprefix("::ffff:")
    servers = [
        node for node in nodes if address in node.listening or colon + port in node.listening
    ]
    if address.startswith(("/", "@")) or re.fullmatch(_LOCAL, host):
        return any(node is origin or node.hosts == origin.hosts for node in servers)
    return any(host in node.hosts for node in servers)
