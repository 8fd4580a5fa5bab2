"""These programs run for as long as an engine does."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


class Daemons:
    """Each has a log in `folder`, and a process group that ends with the `with` block."""

    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self._folder = folder
        self._env = {"PATH": os.environ["PATH"] + ":/usr/sbin", "HOME": str(folder), **env}
        self._running: dict[str, subprocess.Popen] = {}

    def __enter__(self) -> "Daemons":
        return self

    def __exit__(self, *_) -> None:
        for name in reversed(list(self._running)):
            self.stop(name)

    def start(self, name: str, *command: object, env: dict[str, str] | None = None) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                list(map(str, command)),
                cwd=self._folder,
                env=self._env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, name: str, first: int = signal.SIGTERM) -> None:
        process = self._running.pop(name)
        process.send_signal(first)
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def ask(self, *command: object, check: bool = True) -> str:
        """Run a client program, and return its output."""
        done = subprocess.run(
            list(map(str, command)), cwd=self._folder, env=self._env, capture_output=True, text=True
        )
        assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def await_ready(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 150
        while not is_ready():
            dead = [name for name, process in self._running.items() if process.poll() is not None]
            if dead or time.monotonic() > deadline:
                logs = [(self._folder / f"{n}.log").read_text() for n in dead or self._running]
                raise RuntimeError(f"{dead or 'It'} didn't start:\n" + "\n".join(logs))
            time.sleep(0.2)
