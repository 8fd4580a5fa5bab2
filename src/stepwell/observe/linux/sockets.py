"""Names the addresses that traced processes connect to and listen on."""

import os
from _socket import AF_INET, AF_INET6, AF_UNIX, inet_ntop


def decode_address(raw: bytes, cwd: str) -> str | None:
    """A `struct sockaddr` as text, unless it is of a family that leads nowhere outside."""
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    if family == AF_INET and len(raw) >= 8:
        return f"{inet_ntop(AF_INET, raw[4:8])}:{port}"
    if family == AF_INET6 and len(raw) >= 24:
        return f"[{inet_ntop(AF_INET6, raw[8:24])}]:{port}"
    if family == AF_UNIX and raw[2:3] == b"\0":
        return "@" + os.fsdecode(raw[3:].rstrip(b"\0"))
    if family == AF_UNIX and raw[2:]:
        return os.path.normpath(os.path.join(cwd, os.fsdecode(raw[2:].partition(b"\0")[0])))
    return None


def listening_ports(tid: int, fd: int) -> list[str]:
    """The port of a listening TCP socket, as ":port". The kernel may have chosen it."""
    inode = os.readlink(f"/proc/{tid}/fd/{fd}").removeprefix("socket:[").rstrip("]")
    ports = []
    for table in ("tcp", "tcp6"):
        if os.path.exists(path := f"/proc/{tid}/net/{table}"):
            with open(path) as file:
                rows = [line.split() for line in file]
            ports += [f":{int(row[1].rpartition(':')[2], 16)}" for row in rows if row[9] == inode]
    return ports
