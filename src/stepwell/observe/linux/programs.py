"""This module finds out what it can about a program that the Python hooks don't reach."""

import os
import re
from collections.abc import Iterator

from stepwell.model.reads import CLOCK, UNSEEN_PROCESS
from stepwell.observe.hooks.journal import WHOLE, Event, Op
from stepwell.observe.hooks.paths import STARTUP, VARIABLE, is_python

SHELLS = frozenset({"ash", "bash", "busybox", "dash", "ksh", "sh", "zsh"})
_INTERPRETERS = r"[gmn]?awk|R|Rscript|perl[\d.]*|ruby[\d.]*|node(js)?|julia|jq"
_SCRIPTS = (".awk", ".jl", ".js", ".mjs", ".pl", ".py", ".r", ".rb")
# What these do happens in a daemon, or in another view of the file system.
_CONTAINER_CLIENTS = frozenset(
    {"apptainer", "bwrap", "docker", "enroot", "nerdctl", "podman", "singularity"}
)
_TOO_OLD = r"\D+(2.*|3\.\d\D*)"  # Such a Python can't load the hooks.
_LONGEST_SCRIPT = 1 << 20

_SHELL_VARIABLE = r"\$(?:\{[#!]?|\(\(\s*)?([A-Za-z_]\w*)"
_SHELL_OWN = frozenset({"_", "OLDPWD", "PPID", "PWD", "SHLVL"})
_LOOKUP = r"""(?i:env|environ|environ\.get)\s*[\[({.]\s*["']?([A-Za-z_]\w*)"""
_DATE = r"\b(datetime\.(?:utc)?now|date\.today|Sys\.Date|Sys\.time)\("


class TracedProgram:
    """This describes the program that a traced process has just become.

    Reading a variable or the clock makes no system call, so it finds those reads in the program's
    name, arguments and scripts.
    """

    def __init__(self, pid: int) -> None:
        self.name = name_of(pid)
        self.words = _strings(f"/proc/{pid}/cmdline")
        self.is_shell = self.name in SHELLS
        self.removes_trees = self.name == "rm" and any(
            re.fullmatch(r"-[a-zA-Z]*[rR][a-zA-Z]*|--recursive", word) for word in self.words
        )
        self.loads_hooks = (
            is_python(self.name)
            and not re.fullmatch(_TOO_OLD, self.name)
            and _loads_hooks(pid, self.words)
        )
        self.is_bare_python = is_python(self.name) and not self.loads_hooks
        self._interprets = self.is_bare_python or bool(re.fullmatch(_INTERPRETERS, self.name))

    def started(self) -> Iterator[Event]:
        """Yield the reads that the program's name and arguments show."""
        called, *arguments = self.words or [self.name]
        called = os.path.basename(called)
        if called in _CONTAINER_CLIENTS:
            yield Op.UNCHECKABLE, called, UNSEEN_PROCESS.name
        elif called == "date":
            yield Op.UNCHECKABLE, called, CLOCK.name
        elif called in ("printenv", "envsubst") or (called == "env" and not arguments):
            names = [word for word in arguments if word.isidentifier()] or [WHOLE]
            yield from ((Op.ENV, name, None) for name in names)
        elif self.is_shell or self._interprets:
            yield from self._named_in("\n".join(arguments))

    def reading(self, path: str) -> Iterator[Event]:
        """Yield the reads that a file shows, if it is a script of this program."""
        if self.is_shell or (self._interprets and path.lower().endswith(_SCRIPTS)):
            with open(path, "rb") as file:
                text = file.read(_LONGEST_SCRIPT)
            if b"\0" not in text[:80]:
                yield from self._named_in(os.fsdecode(text))

    def _named_in(self, script: str) -> Iterator[Event]:
        pattern = _SHELL_VARIABLE if self.is_shell else _LOOKUP
        for name in set(re.findall(pattern, script)) - _SHELL_OWN:
            yield Op.ENV, name, None
        if not self.is_shell:
            yield from (
                (Op.UNCHECKABLE, call, CLOCK.name) for call in set(re.findall(_DATE, script))
            )


def name_of(pid: int) -> str:
    """Return the file name of the program that a process runs."""
    return os.readlink(f"/proc/{pid}/exe").rpartition("/")[2]


def _strings(path: str) -> list[str]:
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def _loads_hooks(pid: int, words: list[str]) -> bool:
    """Tell whether a Python with these arguments will import the hooks' `sitecustomize`."""
    options = iter(words[1:])
    for word in options:
        if not word.startswith("-") or word.startswith(("-c", "-m")):
            break
        if word in ("-W", "-X"):
            next(options, None)
        elif re.match(r"-[a-zA-VYZ]*[EIS]", word):
            return False
    env = dict(entry.partition("=")[::2] for entry in _strings(f"/proc/{pid}/environ"))
    for entry in env.get("PYTHONPATH", "").split(":") if VARIABLE in env else ():
        if entry == STARTUP:
            return os.access(STARTUP, os.R_OK)
        if os.path.exists(os.path.join(f"/proc/{pid}/cwd", entry, "sitecustomize.py")):
            break
    return False
