"""This module finds the programs that a step has started and hasn't waited for."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import wraps
from typing import Any

from stepwell.observe.hooks.paths import is_users_code
from stepwell.observe.hooks.processes import first_program

_GRACE_SECONDS = 2


class StartedPrograms:
    """This follows the programs that the project starts, since one may outlast its step.

    Such a program is stopped with the task, and may leave its work half done. Make one of these in
    a task's process, before its first task.
    """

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
        """Give the programs a moment to finish, and name those that go on."""
        programs, self.started = self.started, []
        deadline = time.monotonic() + _GRACE_SECONDS
        for program in programs:
            with suppress(OSError, subprocess.TimeoutExpired):
                if program.stdin:
                    program.stdin.close()  # The end of a script does the same.
                program.wait(max(0, deadline - time.monotonic()))
        while (orphans := _orphans()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return [*(_name(each.args) for each in programs if each.poll() is None), *orphans]


def _orphans() -> list[str]:
    """Name the jobs that have outlived their shell. On Linux the supervisor has adopted them."""
    supervisor, names = os.getppid(), []
    with suppress(OSError), open(f"/proc/{supervisor}/task/{supervisor}/children") as children:
        for pid in set(map(int, children.read().split())) - {os.getpid()}:
            # A daemon has left the step's process group.
            with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as name:
                names += [name.read().strip()] if os.getpgid(pid) == os.getpgrp() else []
    return names


def _name(args: Any) -> str:
    """Name a program without its arguments and variables, which may hold secrets."""
    line = args if isinstance(args, str | bytes | os.PathLike) else args[0]
    return os.path.basename(first_program(line))
