"""These hooks notice child processes and connections."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import environment
from .journal import Op
from .patches import Patches
from .paths import STARTUP, VARIABLE, is_python
from .recorder import Handlers, absolute, caller, module_of, recorder

# Libraries start these to learn about the machine.
_MACHINE_QUERIES = frozenset(
    {"fc-list", "file", "ldconfig", "lscpu", "nvidia-smi", "sysctl", "system_profiler", "uname"}
)


def with_hooks(env: Mapping[str, str], setting: str) -> dict[str, str]:
    """Return the variables that make a Python child load the hooks."""
    entries = [each for each in env.get("PYTHONPATH", "").split(os.pathsep) if each != STARTUP]
    rest = os.pathsep.join(entries)
    return {VARIABLE: setting, "PYTHONPATH": STARTUP + os.pathsep + rest if rest else STARTUP}


def install(patches: Patches) -> None:
    # Another interpreter in this process has none of the hooks, and making one isn't audited.
    patches.once_imported("_interpreters", lambda module: patches.precede(module, "create", _apart))
    patches.once_imported("socket", lambda module: _hook_sockets(patches, module.socket))


def _hook_sockets(patches: Patches, socket: type) -> None:
    patches.after(socket, "accept", lambda *_: recorder.emit(Op.ACCEPT, "", True))
    for name in ("recvfrom", "recvfrom_into"):
        patches.after(socket, name, _received)


def _received(answer: tuple[object, object], *_: object, **__: object) -> None:
    if answer[1]:  # Only a datagram has a sender.
        recorder.emit(Op.ACCEPT, "", False)


def _apart(*_: object, **__: object) -> None:
    recorder.emit(Op.UNCHECKABLE, "another interpreter", "process")


def install_untraced(patches: Patches) -> None:
    patches.once_imported("socket", lambda module: patches.after(module.socket, "listen", _listen))


def _listen(_result: None, socket: Any, *_backlog: int) -> None:
    address = socket.getsockname()
    port = f":{address[1]}" if isinstance(address, tuple) else None
    recorder.emit(Op.LISTEN, port or describe_address(address))


def describe_address(address: Any) -> str:
    """Spell a socket's address as the tracer does."""
    if isinstance(address, tuple):
        host = os.fsdecode(address[0]) if isinstance(address[0], str | bytes) else str(address[0])
        return f"[{host}]:{address[1]}" if ":" in host else f"{host}:{address[1]}"
    name = os.fsdecode(address)
    return "@" + name[1:] if name.startswith("\0") else absolute(name)


def _connect(_: object, address: Any) -> None:
    if address is not None:
        recorder.emit(Op.CONNECT, describe_address(address))


def _start(program: Any, env: Any = None) -> None:
    environment.passed_to_child(env)
    recorder.emit(Op.FORK, "")
    name = os.path.basename(os.fsdecode(program))
    if recorder.traced:
        return
    if name not in _MACHINE_QUERIES or recorder.asker(frozenset({"subprocess"})):
        recorder.emit(Op.UNCHECKABLE, "python" if is_python(name) else name, "process")


def _popen(program: Any, args: Any, cwd: object, env: Any) -> None:
    is_script = program == "/bin/sh" and len(args) > 2 and args[1] == "-c"
    _start(first_program(args[2]) if is_script else program, env)


def first_program(script: Any) -> str:
    """Name a shell script's first program, or the shell if the script first sets variables."""
    word = next(iter(os.fsdecode(script).split()), "sh")
    return "sh" if "=" in word else word


def _spawn(program: Any, args: Any, env: Any) -> None:
    if module_of(caller()) != "subprocess":  # `Popen` has been noted already.
        _start(program, env)


AUDITS: Handlers = {
    "subprocess.Popen": _popen,
    "os.system": lambda line: _start(first_program(line)),
    "os.exec": lambda program, _, env: _start(program, env),
    "os.posix_spawn": _spawn,
    "os.fork": lambda: recorder.emit(Op.FORK, ""),
    "os.forkpty": lambda: recorder.emit(Op.FORK, ""),
}
UNTRACED_AUDITS: Handlers = {
    "socket.connect": _connect,
    "socket.sendto": _connect,
    "socket.sendmsg": _connect,
}
