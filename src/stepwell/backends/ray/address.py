"""The ways to name a Ray cluster."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from stepwell.model.errors import UsageError

LOCAL = "local"  # one that is started for the run
CLIENT_SCHEME = "ray://"


def host_and_port(address: str) -> tuple[str, int] | None:
    """None for the addresses that mean this machine by themselves."""
    if address in (LOCAL, "auto"):
        return None
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise UsageError(
        f"'{address}' isn't an address that Ray's jobs can be run at",
        "Set `address` to <head>:6379 on a node of the cluster, ray://<head>:10001 outside it,"
        " auto or local. The dashboard's http:// address won't do.",
    )


def is_this_machine(address: str) -> bool:
    """Nothing is sent there: only a machine's own addresses can be bound."""
    if (endpoint := host_and_port(address)) is None:
        return True
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, place in socket.getaddrinfo(endpoint[0], 0, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(place)
                return True
    return False
