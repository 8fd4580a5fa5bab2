"""Paths that are never a step's input, wherever the project lies."""

from __future__ import annotations

import os
import re
import sys

STEPWELL = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
# For child interpreters, a line each: the observer, whether their code is "tracked", the journal
# and the task's `sys.prefix`.
VARIABLE = "STEPWELL_WATCH"
STANDARD = os.path.dirname(os.__file__)

_FOLDERS = (
    *("/proc/", "/sys/"),
    STEPWELL + "/",
    STANDARD + "/",
    os.path.join(sys.prefix, "lib", os.path.basename(STANDARD), ""),
)


def is_noise(path: str) -> bool:
    """Whether this is a pseudo-file or part of the interpreter, a library or Stepwell."""
    path += "/"
    return (
        path.startswith(_FOLDERS)
        or "/site-packages/" in path
        or "/dist-packages/" in path
        or "/__pycache__/" in path
        or (path.startswith("/dev/") and not path.startswith("/dev/shm/"))
    )


def is_users_code(filename: str) -> bool:
    """`Project.is_project_file` for child interpreters, which may be unable to import it."""
    if filename.startswith("<"):
        return not filename.startswith("<frozen ")
    return not is_noise(filename)


def is_python(program: str) -> bool:
    return re.fullmatch(r"(python|pypy)[\d.]*[dt]?", os.path.basename(program), re.I) is not None
