"""This module asks git about a project's repository. A project may have none, or no git."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepwell.model.debug import debug

if TYPE_CHECKING:
    from subprocess import Popen

# A hook of git's sets these, and they would lead to its repository.
_OF_A_HOOK = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
# A row of `status` for a changed path has this many fields before the path.
_FIELDS = {"1": 8, "u": 10}


class Repository(NamedTuple):
    """This is the state of a working tree. Its paths are relative to the top."""

    top: Path
    commit: str
    branch: str
    remote: str
    changed: list[str]
    untracked: list[str]  # A folder that has no tracked file stands for all that it holds.

    def ignored(self, paths: list[str]) -> set[str]:
        """Name those of some untracked paths that git would ignore."""
        given = b"".join(os.fsencode(path) + b"\0" for path in paths)
        return set(_rows(start(self.top, "check-ignore", "-z", "--stdin"), given) if paths else ())


def start(folder: Path, *words: str) -> "Popen[bytes]":
    """Start git, which takes no lock that could get in the user's way. It may raise OSError."""
    from subprocess import PIPE, Popen

    variables = {name: text for name, text in os.environ.items() if name not in _OF_A_HOOK}
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=variables)


def top_of(folder: Path) -> Path | None:
    return next((e for e in (folder, *folder.parents) if os.path.exists(e / ".git")), None)


def repository_of(root: Path) -> Repository | None:
    """Look at the repository that holds a folder, or return None if git can't."""
    if (top := top_of(root)) is None:
        return None
    options = "--porcelain=v2 --branch -z --no-renames --no-ahead-behind --untracked-files=normal"
    try:
        status = start(top, "status", *options.split(), "--ignore-submodules=untracked")
        urls = _rows(start(top, "config", "-z", "--get-regexp", r"^remote\..*\.url$"))
        rows = _rows(status)
    except OSError as error:
        debug("git can't be started: %s", error)
        return None
    if not rows:
        return None
    facts = dict(row[2:].partition(" ")[::2] for row in rows if row[0] == "#")
    remotes = {name[7:-4]: url for name, _, url in (row.partition("\n") for row in urls)}
    names = facts.get("branch.upstream", "").partition("/")[0], "origin", *remotes
    return Repository(
        top,
        facts["branch.oid"].replace("(initial)", ""),
        facts["branch.head"].replace("(detached)", ""),
        next((remotes[name] for name in names if name in remotes), ""),
        [row.split(" ", _FIELDS[row[0]])[-1] for row in rows if row[0] in _FIELDS],
        [row[2:] for row in rows if row[0] == "?"],
    )


def _rows(process: "Popen[bytes]", given: bytes = b"") -> list[str]:
    output, errors = process.communicate(given)
    if errors:
        debug("git says: %s", os.fsdecode(errors).strip())
    return os.fsdecode(output).split("\0")[:-1]
