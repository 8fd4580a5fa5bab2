"""What the driver can know of the place where a task would run."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stepwell.model.reads import Read
from stepwell.observe.footprint import KINDS
from stepwell.store.trees import digest_of


class MachineIdentity(Struct, frozen=True):
    """Equal for two processes that see the same libraries, or the same files."""

    libraries: str
    files: str


def whereabouts(root: Path) -> MachineIdentity:
    """A folder's inode and time are the same on every machine that mounts it."""
    folders = [os.path.realpath(entry) for entry in sys.path if entry]
    kept = [each for each in folders if each.endswith("-packages") or not _is_under(each, root)]
    python = os.stat(sys.executable)
    inodes = [(each, os.stat(each).st_ino) for each in kept if _holds_libraries(each)]
    machine = [os.uname().nodename, str(os.stat("/").st_dev)]
    with suppress(OSError):
        machine.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return MachineIdentity(digest_of(python.st_ino, python.st_ctime_ns, inodes), digest_of(machine))


def _is_under(path: str, root: Path) -> bool:
    return Path(path).is_relative_to(root)


def _holds_libraries(folder: str) -> bool:
    try:
        return any(name.endswith((".dist-info", ".egg-info")) for name in os.listdir(folder))
    except OSError:
        return False


class TargetVisibility(Struct):
    """The defaults are those of a task that runs here."""

    env: Mapping[str, str | None] = {}  # None stands for a variable that isn't set
    inherits_env: bool = True
    image: str = ""
    same_libraries: bool = True
    same_files: bool = True
    # Whether the task finds a path of the project, or a listing of it, as it is here.
    ships: Callable[[str, bool], bool] = lambda path, listed: True
    # Whether the project's globals have the values there that they have here.
    same_globals: bool = True

    def variable(self, name: str) -> str | None:
        return self.env.get(name, os.environ.get(name))

    def settles(self, read: Read) -> bool:
        """Whether the image, which is in the key, already vouches for a read."""
        in_project = "/" in read.subject and not os.path.isabs(read.subject)
        return bool(self.image) and read.kind in ("library", "program") and not in_project

    def sees(self, kind: str, subject: str) -> bool:
        if kind == "env":
            is_one = subject.replace("_", "a").isalnum()
            return subject in self.env or (self.inherits_env and (is_one or not self.env))
        if kind == "library":
            return self.same_libraries
        if kind == "program" and "/" not in subject:
            return self.same_files and self.inherits_env and "PATH" not in self.env
        if kind not in KINDS:
            return True
        if os.path.isabs(subject):
            return self.same_files
        return self.ships(os.path.dirname(subject) if kind == "glob" else subject, kind in _LISTED)

    def imports_alike(self, reads: Iterable[tuple[str, str]]) -> bool:
        """Whether importing the project there would find what it found here."""
        return all(
            self.sees(kind, subject)
            and (kind != "env" or self.variable(subject) == os.environ.get(subject))
            for kind, subject in reads
        )


_LISTED = ("listing", "glob")
