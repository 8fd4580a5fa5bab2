"""Programs that a step has started and hasn't waited for, also as a shell's background jobs."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import wraps
from typing import Any

from .places import is_users_code

_GRACE_SECONDS = 2


class Programs:
    """Make one in a task process, before its first task."""

    def __init__(self) -> None:
        self.started: list[subprocess.Popen[Any]] = []
        start = subprocess.Popen.__init__

        @wraps(start)
        def start_and_note(program: Any, /, *args: Any, **kwargs: Any) -> None:
            start(program, *args, **kwargs)
            if is_users_code(sys._getframe(1).f_code.co_filename):
                self.started = [each for each in self.started if each.returncode is None]
                self.started.append(program)

        subprocess.Popen.__init__ = start_and_note  # type: ignore[assignment, method-assign]

    def wait(self) -> list[str]:
        """Give them a moment to finish, and name those that go on. They may never end."""
        programs, self.started = self.started, []
        deadline = time.monotonic() + _GRACE_SECONDS
        for program in programs:
            with suppress(OSError, subprocess.TimeoutExpired):
                if program.stdin:
                    program.stdin.close()  # as the end of a script does
                program.wait(max(0, deadline - time.monotonic()))
        while (orphans := _orphans()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return [*(_name(each.args) for each in programs if each.poll() is None), *orphans]


def _orphans() -> list[str]:
    """Name the jobs that have outlived their shell. On Linux the keeper has adopted them."""
    keeper, names = os.getppid(), []
    with suppress(OSError), open(f"/proc/{keeper}/task/{keeper}/children") as children:
        for pid in set(map(int, children.read().split())) - {os.getpid()}:
            # A daemon has left the step's process group.
            with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
                names += [name.read().strip()] if os.getpgid(pid) == os.getpgrp() else []
    return names


def _name(args: Any) -> str:
    """Its arguments, and the variables that a shell's line sets first, may hold secrets."""
    line = os.fsdecode(args if isinstance(args, str | bytes | os.PathLike) else args[0])
    first = next(iter(line.split()), "")
    return "sh" if "=" in first else os.path.basename(first)
