"""The driver's line to a Ray cluster, through a process of its own.

Ray's client prints, starts threads, takes signals over, serves one cluster only, and ends its
process when that cluster goes. None of it may happen to a driver, which may be a notebook.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from typing import Any, ClassVar

from stepwell.backends.ray.address import LOCAL, host_and_port
from stepwell.model.errors import StepwellError

_PATIENCE = 180
# The head forks a server for each ray:// connection, which now and then hangs or dies.
_CHANCE_FAULT = "Initialization failure from server"
_ATTEMPTS = 3
_HOW_TO_CONNECT = (
    "Check that the cluster is up, with the same versions of Ray and Python as here, and that"
    " RAY_AUTH_MODE and the token match. From outside the cluster, use ray://<head>:10001."
)


class Link:
    """Targets with one address share one, so that a run starts one local cluster at most."""

    _shared: ClassVar[dict[str, "Link"]] = {}
    _sharing = threading.Lock()

    def __init__(self, address: str) -> None:
        self._address = address
        self._users = 0
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def to(cls, address: str) -> "Link":
        with cls._sharing:
            link = cls._shared.setdefault(address, cls(address))
            link._users += 1
            return link

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def call(self, method: str, argument: object) -> Any:
        """A method of `client.Client`."""
        with self._lock:
            for _ in range(_ATTEMPTS):
                answer = self._exchange(method, argument)
                if "error" not in answer:
                    return answer["value"]
                if answer["connected"]:
                    raise StepwellError(
                        f"Ray failed to {method} jobs: {answer['error']}",
                        "Check the target's keys, and `ray status`.",
                    )
                self._stop(0)
                if _CHANCE_FAULT not in answer["error"]:
                    break
            raise self._unreachable(answer["error"])

    def close(self) -> None:
        with self._sharing, self._lock:
            self._users -= 1
            if not self._users:
                del self._shared[self._address]
                self._stop(30)

    def _exchange(self, method: str, argument: object) -> Any:
        if self._process is None:
            self._start()
        line = b""
        try:
            with suppress(OSError):
                self._channel.sendall(json.dumps([method, argument]).encode() + b"\n")
                line = self._answers.readline()
        finally:
            # Also after an interrupt, or the next call would get this one's answer.
            last_words = "" if line.endswith(b"\n") else self._stop(0)
        if not line.endswith(b"\n"):
            raise self._unreachable(last_words or "it doesn't answer")
        return json.loads(line)

    def _start(self) -> None:
        if endpoint := host_and_port(self._address):
            try:  # Ray would try for minutes
                socket.create_connection(endpoint, timeout=15).close()
            except OSError as error:
                raise self._unreachable(error.strerror or str(error)) from None
        self._files = ExitStack()
        self._log = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_PATIENCE)
        self._files.enter_context(self._channel)
        self._answers = self._files.enter_context(self._channel.makefile("rb"))
        program = [sys.executable, "-P", "-m", "stepwell.backends.ray.client"]
        with theirs:
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), self._address],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it must survive Ctrl-C to cancel the jobs
            )

    def _environment(self) -> dict[str, str]:
        env = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would upload the current folder
        }
        env.pop("RAY_ADDRESS", None)
        if self._address == LOCAL:
            # On the loopback address only, and with a token that no other user or file has.
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        return env

    def _stop(self, seconds: float) -> str:
        """The last lines that the process printed."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with self._files:
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            process.wait()
            self._log.seek(0)
            return "\n".join(self._log.read().decode(errors="replace").splitlines()[-5:])

    def _unreachable(self, why: str) -> StepwellError:
        if self._address == LOCAL:
            return StepwellError(f"the local Ray cluster failed: {why}", "Try `ray.init()` here.")
        return StepwellError(f"Ray at {self._address} can't be reached: {why}", _HOW_TO_CONNECT)
