"""This module finds the programs that a step has started and hasn't waited for."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from stepwell.model.errors import StepwellError
from stepwell.observe.hooks.paths import is_users_code
from stepwell.observe.hooks.processes import first_program
from stepwell.observe.hooks.recorder import is_listed_as, module_of

_GRACE_SECONDS = 2
_RANK_SECONDS = 1800  # PyTorch lets ranks wait this long for each other.


class StartedPrograms:
    """This follows the programs that the project starts, since one may outlast its step.

    Such a program is stopped with the task, and may leave its work half done. Make one of these in
    a task's process, before its first task.
    """

    def __init__(self, start_rank: Callable[[Callable[..., None], dict[str, Any]], None]) -> None:
        """`start_rank` stands in for a library's relaunch of the script, given its options."""
        self.started: list[subprocess.Popen[Any]] = []
        self._ranks: list[subprocess.Popen[Any]] = []
        start = subprocess.Popen.__init__

        @wraps(start)
        def start_and_note(program: Any, /, *args: Any, **kwargs: Any) -> None:
            if is_listed_as(module_of(sys._getframe(1)), "relaunchers"):
                start_rank(partial(start, program), kwargs)
                self._ranks.append(program)
                return
            start(program, *args, **kwargs)
            if is_users_code(sys._getframe(1).f_code.co_filename):
                self.started = [each for each in self.started if each.returncode is None]
                self.started.append(program)

        subprocess.Popen.__init__ = start_and_note  # type: ignore[assignment, method-assign]

    def wait_for_ranks(self) -> None:
        """Let the other ranks end the step too. One that waits for this rank never would."""
        ranks, self._ranks = self._ranks, []
        deadline = time.monotonic() + _RANK_SECONDS
        for number, rank in enumerate(ranks, 1):
            try:
                fault = rank.wait(max(0, deadline - time.monotonic())) and "has failed"
            except subprocess.TimeoutExpired:
                fault = f"hasn't ended {_RANK_SECONDS // 60} minutes after the first"
            if fault:
                raise StepwellError(f"the step's local rank {number} {fault}", "See its log.")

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
