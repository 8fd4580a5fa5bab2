"""This drives a backend through its protocol, with jobs that are bare Python."""

import importlib
import json
import socketserver
import textwrap
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
import pytest
from engines.base import NODE_ADDRESS, Engine
from engines.network import add_node_address

from stepwell.backends.protocol import Backend, JobRequest, JobState, Place
from stepwell.config.targets import read_quantity

_CLASSES = {
    "azure-batch": ("azure.batch_backend", "AzureBatchBackend"),
    "azureml": ("azure.ml_backend", "AzureMlBackend"),
    "local": ("local.container", "ContainerBackend"),
    "kubernetes": ("kubernetes.backend", "KubernetesBackend"),
    "ray": ("ray.backend", "RayBackend"),
    "slurm": ("slurm", "SlurmBackend"),
}

_PRELUDE = """\
import json, os, signal, socket, sys, time
def tell(message):
    with socket.create_connection({address!r}) as connection:
        connection.sendall(json.dumps(message).encode())
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
"""


def choices_of(names):
    """Docker goes through the same backend as podman, so CI leaves it out."""
    long = {"docker": [pytest.mark.long]}
    return [pytest.param(name, marks=[pytest.mark.slow, *long.get(name, ())]) for name in names]


def only_on(*names: str):
    """Mark a test that takes `engine` or `jobs` as being for these engines alone."""
    return pytest.mark.parametrize("engine", choices_of(names), indirect=True, scope="session")


def make_backend(target: dict, root: Path, store: str = "s3://bucket/store") -> Backend:
    module, name = _CLASSES[target["backend"]]
    kind = getattr(importlib.import_module(f"stepwell.backends.{module}"), name)
    parsed = msgspec.convert(target, kind.target_type, dec_hook=read_quantity)
    return kind(parsed, Place(root, store, root / ".stepwell" / "backend"))


def until(condition: Callable[[], object], seconds: float = 90):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.2)
    return outcome


class Mailbox(socketserver.TCPServer):
    """This collects what jobs pass to `tell`, since not all can see this machine's files."""

    request_queue_size = 64

    def __init__(self) -> None:
        add_node_address()
        super().__init__((NODE_ADDRESS, 0), socketserver.BaseRequestHandler)
        self.messages: list = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request, client_address) -> None:
        with request.makefile("rb") as stream:
            self.messages.append(json.load(stream))

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()


class Jobs:
    def __init__(self, engine: Engine, root: Path, mailbox: Mailbox) -> None:
        root.mkdir()
        self.root = root
        self.told = mailbox.messages
        self._engine = engine
        self._prelude = _PRELUDE.format(address=mailbox.server_address)
        self._backends: list[Backend] = []
        self._submitted: list[tuple[Backend, list[str]]] = []

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_) -> None:
        for backend, handles in self._submitted:
            backend.cancel(handles)
            self.ended(backend, handles)
            backend.release(handles)
        for backend in self._backends:
            backend.close()

    def backend(self, **keys) -> Backend:
        """Make a backend for the engine's target, with these keys added."""
        self._backends.append(make_backend(self._engine.target | keys, self.root))
        self._backends[-1].check()
        return self._backends[-1]

    def request(self, code: str, *arguments: str, **fields) -> JobRequest:
        """The code finds json, os, signal, socket, sys and time imported, and `tell`."""
        program = self._prelude + textwrap.dedent(code)
        return JobRequest(f"job-{uuid.uuid4().hex[:12]}", ["-c", program, *arguments], **fields)

    def submit(self, backend: Backend, request: JobRequest | str) -> list[str]:
        request = self.request(request) if isinstance(request, str) else request
        handles = backend.submit(request._replace(image=backend.image()))
        self._submitted.append((backend, handles))
        return handles

    def ended(self, backend: Backend, handles: list[str], seconds: float = 90) -> list[JobState]:
        """Give each job's state when it was first seen to have ended."""
        states: dict[str, JobState] = {}

        def all_ended() -> bool:
            waiting = [handle for handle in handles if handle not in states]
            polled = zip(waiting, backend.poll(waiting), strict=True)
            states.update((handle, state) for handle, state in polled if state.phase == "ended")
            return len(states) == len(handles)

        until(all_ended, seconds)
        return [states[handle] for handle in handles]

    def hear(self, count: int = 1) -> list:
        """Wait until the jobs have told this many things."""
        until(lambda: len(self.told) >= count)
        return list(self.told)
