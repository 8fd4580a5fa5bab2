"""This module finds out what it can about a program that the Python hooks don't reach."""

import os
import re
from collections.abc import Iterable, Iterator

from stepwell.model.reads import CLOCK, UNSEEN_PROCESS
from stepwell.observe.hooks.journal import WHOLE, Event, Op
from stepwell.observe.hooks.paths import (
    MTIME,
    MUTED,
    OWNER,
    PERMISSIONS,
    STARTUP,
    VARIABLE,
    is_python,
)
from stepwell.observe.hooks.queries import date_in
from stepwell.observe.shared_libraries import may_count, variables_of
from stepwell.observe.variables import PROGRAM

SHELLS = frozenset({"ash", "bash", "busybox", "dash", "ksh", "sh", "zsh"})
_INTERPRETERS = r"[gmn]?awk|R|Rscript|perl[\d.]*|ruby[\d.]*|node(js)?|julia|jq"
_SCRIPTS = (".awk", ".jl", ".js", ".mjs", ".pl", ".py", ".r", ".rb", ".rmd", ".sql")
_MAKEFILE = r".*/((gnu)?makefile[^/]*|[^/]*\.(mk|make))"
# What these do happens in a daemon, or in another view of the file system.
_CONTAINER_CLIENTS = frozenset(
    {"apptainer", "bwrap", "docker", "enroot", "nerdctl", "podman", "singularity"}
)
_TOO_OLD = r"\D+(2.*|3\.\d\D*)"  # Such a Python can't load the hooks.
_LONGEST_SCRIPT = 1 << 20

_SHELL_VARIABLE = r"\$(?:\{[#!]?|\(\(\s*)?([A-Za-z_]\w*)"
_SHELL_OWN = frozenset({"_", "OLDPWD", "PPID", "PWD", "SHLVL", "HOSTNAME"})
# These make a shell read variables that its script doesn't spell.
_SHELL_ANY = (
    r"(?m)\$\{![A-Za-z_]\w*[}*@:]|\beval\b.*\\\$|\b(export -p|compgen -[ev])\b|^\s*set\s*\|"
)
_MAKE_VARIABLE = r"(?m)(?:\$[({]|^\s*ifn?def\s+|^(?=\w+\s*\?=))([A-Za-z_]\w*)"
_LOOKUP = r"""(?i:env|environ|environ\.get)\s*[\[({.]\s*["']?([A-Za-z_]\w*)"""
_KEY = r"\d[A-Z]+\d|[A-Z]{16}|\d{5}"
_DATE = (
    r"\b(datetime\.(?:utc)?now|date\.today|Sys\.Date|Sys\.time|Date\.now|new Date(?=\(\))|systime"
    r"|today|now|time\.time)\(|\b(Time\.now|Date\.today|localtime(?!\s*\(\s*[$\w]))"
)
_RUNS_DATE = r"(?m)^[^#\n]*(?<![\w./-])date\b(?![=.]).*$"
_ECHOED = (
    r"""\s*(\w+\(\)\s*\{\s*)?(echo|printf)\s("[^"]*"|[^|>;&"])*"""
    r"(>&2|(>>|\| *tee( -a)?)\s*\S*(?i:log)\S*)?[\s;}]*"
)
_SECONDS = r"\$\(date \+%s(?:\.?%N)?\)"
_SHELL_DATE = r"EPOCH(?:SECONDS|REALTIME)|%\([^)]*\)T"

# With such an argument, these programs ask for the date.
_ASK_FOR_DATE = {
    "find": r"-[acm](time|min)|-newer.t|-daystart",
    "git": r"--(since|until).*|.*%[ac]r.*|.*=relative",
}
_UNAME_WITH_HOST = r"-\w*[an]\w*|--nodename|--all"

# These programs take no more from a stat call than a file's type and size, or they put the rest
# into a copy or an archive. With the argument that stands beside one, it does look at times.
_HEED_NO_TIMES = {
    **dict.fromkeys(
        """
        ar as awk basename bzip2 cat cc cc1 cc1plus chmod cmp collect2 comm cut dd diff dirname du
        env g++ gawk gcc git grep gzip head install join ld ln mawk md5sum mkdir mktemp paste
        readlink realpath rm rmdir sed sha1sum sha256sum sort split tail tee touch tr uniq unzip wc
        xargs xz zip zstd
        """.split(),  # noqa: SIM905
        "",
    ),
    **dict.fromkeys(("cp", "mv"), r"-[a-zA-Z]*u[a-zA-Z]*|--update.*"),
    **dict.fromkeys(("test", "["), r"-[no]t"),
    "find": r"-[acm]?newer.*|-[acm](time|min)|-f?printf|-f?ls|-perm|-user|-group|-[ug]id",
    "ls": r"-[a-zA-Z]*[tlgnouc][a-zA-Z]*|--sort=time|--(full-)?time.*",
    "tar": r"--newer.*|-N",
}
# With such an argument, git takes a file as unchanged if its time is.
_GIT_COMPARES = r"status|diff(-\w+)?|--dirty.*"
_SHOW_TIMES = frozenset({"date", "stat"})


class TracedProgram:
    """This describes the program that a traced process has just become.

    Reading a variable or the clock makes no system call, so it finds those reads in the program's
    name, arguments and scripts.
    """

    def __init__(self, pid: int) -> None:
        self._file = os.readlink(f"/proc/{pid}/exe")
        self.name = os.path.basename(self._file)
        self.words = _strings(f"/proc/{pid}/cmdline") or [self.name]
        self._called = os.path.basename(self.words[0])
        self.is_shell = self.name in SHELLS
        self.removes_trees = self.name == "rm" and self._has(r"-[a-zA-Z]*[rR][a-zA-Z]*|--recursive")
        self.loads_hooks = (
            is_python(self.name)
            and not re.fullmatch(_TOO_OLD, self.name)
            and _loads_hooks(pid, self.words)
        )
        self.is_bare_python = is_python(self.name) and not self.loads_hooks
        self._interprets = self.is_bare_python or bool(re.fullmatch(_INTERPRETERS, self.name))
        # Its scripts ask for the date only for logs and timers. This is None until one has asked.
        self.echoes_date: bool | None = None
        # It may use these aspects of the files that it examines. If that is only what a program
        # might do, the look is weak: it counts for the files that nothing in the task opens.
        self.aspects, self.looks_weakly = self._aspects()

    def _has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.words[1:] if pattern)

    def _aspects(self) -> tuple[tuple[str, ...], bool]:
        if self.is_shell or self.loads_hooks:
            return (), False
        tool = re.sub(r"^\w+-linux-\w+-|(-[\d.]+|\.bfd)$", "", self._called)
        if tool in _SHOW_TIMES or self._has(_HEED_NO_TIMES.get(tool, "")):
            lists_all = tool == "stat" or self._has(
                r"-[a-zA-Z]*l[a-zA-Z]*|-perm|-user|-group|-[ug]id"
            )
            return (MTIME, PERMISSIONS, OWNER) if lists_all else (MTIME,), False
        if self.name == "git" and self._has(_GIT_COMPARES):
            return (MTIME,), True
        return () if tool in _HEED_NO_TIMES or self.name == "git" else (MTIME,), True

    def started(self) -> Iterator[Event]:
        """Yield the reads that the program's name and arguments show."""
        called, arguments = self._called, self.words[1:]
        if not (self.loads_hooks or self.is_shell):
            yield Op.LIBRARY_ENV, PROGRAM + self._file, None
        if called == "hostname" or (called == "uname" and self._has(_UNAME_WITH_HOST)):
            yield _host()
        if called in _CONTAINER_CLIENTS:
            yield Op.UNCHECKABLE, called, UNSEEN_PROCESS.name
        elif self._asks_for_date():
            yield Op.UNCHECKABLE, called, CLOCK.name
        elif called in ("printenv", "envsubst") or (called == "env" and not arguments):
            names = [word for word in arguments if word.isidentifier()] or [WHOLE]
            yield from ((Op.ENV, name, None) for name in names)
        elif self.is_shell or self._interprets:
            yield from self._named_in("\n".join(arguments))
        elif not self.loads_hooks:
            yield from _dates_in_queries(each for each in arguments if " " in each)

    def _asks_for_date(self) -> bool:
        if self._called == "date":  # It may only convert a file's time or a given day.
            return not self._has(r"-r|--reference.*|(-d|--date=)?(@\d+|\d{4}-?\d\d-?\d\d).*")
        return self._has(_ASK_FOR_DATE.get(self._called, ""))

    def reading(self, path: str) -> Iterator[Event]:
        """Yield the reads that a file shows, if it is a script or a library of this program."""
        if ".so" in path and may_count(path) and not self.loads_hooks:
            yield Op.LIBRARY_ENV, variables_of(path), None
        is_makefile = self.name.endswith("make") and re.fullmatch(_MAKEFILE, path, re.IGNORECASE)
        is_query = path.endswith(".sql") and not self.loads_hooks
        is_script = self.is_shell or (self._interprets and path.lower().endswith(_SCRIPTS))
        if not (is_script or is_query or is_makefile):
            return
        with open(path, "rb") as file:
            text = os.fsdecode(file.read(_LONGEST_SCRIPT))
        if is_makefile:
            yield from ((Op.ENV, name, None) for name in set(re.findall(_MAKE_VARIABLE, text)))
        elif is_query:
            yield from _dates_in_queries([text])
        elif "\0" not in text[:80]:
            yield from self._named_in(text)

    def _named_in(self, script: str) -> Iterator[Event]:
        names = set(re.findall(_SHELL_VARIABLE if self.is_shell else _LOOKUP, script))
        for arithmetic in re.findall(r"\(\((.*?)\)\)", script) if self.is_shell else ():
            names.update(re.findall(r"\b[A-Za-z_]\w*", arithmetic))
        yield from ((Op.ENV, name, None) for name in names - _SHELL_OWN)
        if not self.is_shell:
            # It may look up any name that it spells, as through a helper of its own.
            words = set(re.findall(r"\b[A-Z][A-Z\d_]{2,}\b", script)) - set(os.environ.values())
            # The names are stored, so a word that looks like a key is left out.
            spelled = (each for each in words if each in os.environ or not re.search(_KEY, each))
            yield from ((Op.LIBRARY_ENV, name, None) for name in spelled)
            calls = {"".join(each) for each in re.findall(_DATE, script)}
            yield from ((Op.UNCHECKABLE, call, CLOCK.name) for call in calls)
            return
        yield from ((Op.UNCHECKABLE, e, CLOCK.name) for e in set(re.findall(_SHELL_DATE, script)))
        if "<<" in script:  # A query may reach its program through standard input.
            yield from _dates_in_queries(re.findall(r"(?im)^\s*select\b[^;]*", script))
        if re.search(_RUNS_DATE, script):
            lines = re.findall(_RUNS_DATE, _without_timers(script))
            are_echoed = all(re.fullmatch(_ECHOED, line) for line in lines)
            self.echoes_date = are_echoed and self.echoes_date is not False
        if "HOSTNAME" in names:
            yield _host()
        if re.search(_SHELL_ANY, script):
            yield Op.LIBRARY_ENV, "*", None
        if re.search(r"\s-[no]t\s", script):
            self.aspects = (MTIME,)


def _without_timers(script: str) -> str:
    """Take out the readings of `date` if the script uses them only in differences."""
    assigned = rf"\b(\w+)={_SECONDS}"
    names = "|".join(re.findall(assigned, script)) or "(?!)"
    reading = rf"(?:\$?\{{?\b(?:{names})\b\}}?|{_SECONDS})"
    rest = re.sub(rf"\(\s*{reading}\s*-\s*{reading}\s*\)", "", re.sub(assigned, "", script))
    is_used = re.search(rf"\$\{{?({names})\b|\(\(.*\b({names})\b|\bexport .*\b({names})\b", rest)
    return script if is_used else rest


def _host() -> Event:
    return Op.NOTE, "", ("host", os.uname().nodename)


def _dates_in_queries(texts: Iterable[str]) -> Iterator[Event]:
    for found in filter(None, map(date_in, texts)):
        yield Op.UNCHECKABLE, f"{found} in SQL", CLOCK.name


def name_of(pid: int) -> str:
    """Return the file name of the program that a process runs."""
    return os.readlink(f"/proc/{pid}/exe").rpartition("/")[2]


def parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1])


def prints_to_log(pid: int) -> bool:
    """Tell whether a process's standard output goes to the task's log."""
    log = _environment(pid).get(VARIABLE, "").rpartition("\n")[2]
    return str(os.stat(f"/proc/{pid}/fd/1").st_ino) == log


def is_muted(pid: int) -> bool:
    """Tell whether a process, or one that started it, was started by a muted function."""
    return _environment(pid).get(VARIABLE) == MUTED


def _environment(pid: int) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in _strings(f"/proc/{pid}/environ"))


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
    env = _environment(pid)
    for entry in env.get("PYTHONPATH", "").split(":") if VARIABLE in env else ():
        if entry == STARTUP:
            return os.access(STARTUP, os.R_OK)
        if os.path.exists(os.path.join(f"/proc/{pid}/cwd", entry, "sitecustomize.py")):
            break
    return False
