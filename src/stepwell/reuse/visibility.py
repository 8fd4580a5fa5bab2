"""This module describes what the driver can know of the place where a task would run."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from stepwell.store.trees import digest_of


class MachineIdentity(Struct, frozen=True):
    """These digests are equal for two processes that see the same libraries, or the same files.

    A job reports its own, and so the driver learns which reads it can check for that target.
    """

    libraries: str
    files: str


def identify_machine(root: Path) -> MachineIdentity:
    """Return the identity of this process.

    Libraries are known by the inodes of their folders, which are the same on every machine that
    mounts them.
    """
    folders = [os.path.realpath(entry) for entry in sys.path if entry]
    kept = [
        each
        for each in folders
        if each.endswith("-packages") or not Path(each).is_relative_to(root)
    ]
    python = os.stat(sys.executable)
    inodes = [(each, os.stat(each).st_ino) for each in kept if _holds_libraries(each)]
    machine = [os.uname().nodename, str(os.stat("/").st_dev)]
    with suppress(OSError):
        machine.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return MachineIdentity(digest_of(python.st_ino, python.st_ctime_ns, inodes), digest_of(machine))


def _holds_libraries(folder: str) -> bool:
    try:
        return any(name.endswith((".dist-info", ".egg-info")) for name in os.listdir(folder))
    except OSError:
        return False


class Packages(Protocol):
    """This knows a target's own packages. Each answer is None where only a job can tell."""

    def state(self, subject: str) -> str | None: ...

    def plugins(self, group: str) -> str | None: ...

    def file(self, subject: str) -> str | None: ...

    def may_have(self, program: str) -> bool: ...


class TargetVisibility(Struct):
    """This says how the place where a task would run differs from this process.

    Each kind of read tells from it whether it can be checked here. A read that can't is left to
    the task's job. The defaults describe a task that runs here.
    """

    # The target sets these variables. None stands for one that it unsets.
    env: Mapping[str, str | None] = {}
    inherits_env: bool = True  # The task also gets the other variables of this process.
    image: str = ""  # This is the identity of its container image, which is part of the key.
    same_libraries: bool = True
    same_files: bool = True  # It runs on this machine, and so shares what is outside the project.
    # This tells whether the task finds a path of the project, or its listing, as it is here.
    ships: Callable[[str, bool], bool] = lambda path, listed: True
    same_globals: bool = True  # The project's globals have the values there that they have here.
    # The image vouches for its libraries and programs. A mere tag can't, as it may have moved.
    trusts_image: bool = True
    has_packages: bool = False  # Its libraries are the target's own, and not its image's.
    packages: Packages | None = None  # The driver knows them by this. A job looks for itself.

    def variable(self, name: str) -> str | None:
        """Return the value that the target gives a variable, or else the one that it has here."""
        return self.env.get(name, os.environ.get(name))
