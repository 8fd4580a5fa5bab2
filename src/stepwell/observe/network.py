"""This module tells a task's connections among its own processes from those that lead out."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from stepwell.model.reads import CONNECTION, INCOMING, Traffic, Uncheckable

_LOCAL = r"localhost|127\.[\d.]+|0\.0\.0\.0|::1?|"
# These lead to name services, system logs and GPU drivers, which are no source of data. A resolver
# "connects" to port 0 to rank addresses.
_SERVICES = (
    r".*:(0|53)|/dev/log|(/var)?/run/(nscd|systemd|nvidia-persistenced|avahi-daemon|uuidd)/.*"
    r"|/var/lib/sss/.*|.*/nvidia-mps/.*|@cuda-.*"
)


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


def _stays_inside(address: str, origin: Traffic, nodes: Sequence[Traffic]) -> bool:
    host, colon, port = address.rpartition(":")
    host = host.strip("[]").removeprefix("::ffff:")
    servers = [
        node for node in nodes if address in node.listening or colon + port in node.listening
    ]
    if address.startswith(("/", "@")) or re.fullmatch(_LOCAL, host):
        return any(node is origin or node.addresses == origin.addresses for node in servers)
    return any(host in (node.addresses or own_addresses()) for node in servers)
