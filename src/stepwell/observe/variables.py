"""This module says which of the variables that a library or a program reads can change a result.

All can, except those that are listed as harmless. A variable that the project's own code or a
shell script reads always counts, and doesn't come here.
"""

import mmap
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache

from stepwell.libraries import all_facts
from stepwell.libraries.families import HARMLESS_VARIABLES
from stepwell.observe.hooks.clock import ZONE

# A name with this in front is a program, and stands for all the variables that its file spells.
PROGRAM = "@"
# This stands for the order in which programs sort text, which three variables decide.
COLLATION = "LC_COLLATE"

# Each entry says why those variables change no result. `*` stands for any text.
_HARMLESS = {
    "They describe the terminal, or how output looks there.": """
        *COLOR* COLUMNS DISPLAY EDITOR INSIDE_EMACS ITERM_* JPY_* JUPYTER_* LESS* LINES MANPAGER
        PAGER PS1 PS2 PS4 PYCHARM_* STY TERM* TMUX* TTY_* VISUAL VSCODE_* WAYLAND_DISPLAY WT_*
    """,
    "They say that CI is running, and which job it is.": """
        BITBUCKET_* BUILDKITE* BUILD_ID BUILD_NUMBER BUILD_URL CI CIRCLE* CI_* CODEBUILD_*
        CONTINUOUS_INTEGRATION GITHUB_* GITLAB_* JENKINS_* PYTEST_* RUNNER_* TF_BUILD TRAVIS*
    """,
    "They say who the user is, and where that user's files lie. The files themselves count.": """
        APPDATA EMAIL HOME HOSTNAME LNAME LOCALAPPDATA LOGNAME MAIL OLDPWD PWD SHELL SHLVL SUDO_*
        TEMP TMP TMPDIR USER USERNAME USERPROFILE XDG_* _ DBUS_* SSH_* GPG_*
    """,
    "They say where programs and libraries are found. Those that are found count.": """
        CONDA_* DYLD_* LD_LIBRARY_PATH MAMBA_* PATH PATHEXT PIP_* PYENV_* PYTHONHOME PYTHONPATH
        PYTHONUSERBASE PYTHONNOUSERSITE UV UV_* VIRTUAL_ENV*
    """,
    "They choose the language of messages. The order of sorting counts by itself.": """
        LANG LANGUAGE LC_*
    """,
    "They decide how Python and make report and buffer, and not what they compute.": """
        MAKELEVEL PYTHONBREAKPOINT PYTHONDONTWRITEBYTECODE PYTHONFAULTHANDLER PYTHONUNBUFFERED
        PYTHONPYCACHEPREFIX PYTHONSTARTUP COVERAGE_* COV_CORE_* *_LOG_LEVEL *_VERBOSITY
    """,
    "They are logins, or the way to a server. The connection itself can't be checked.": """
        *_PROXY *_CA_BUNDLE SSL_CERT_* SSLKEYLOGFILE NETRC DO_NOT_TRACK *_TELEMETRY*
        AWS_* AZURE_* GOOGLE_* GCE_* CLOUDSDK_* IDENTITY_* MSI_*
        *_TOKEN *_SECRET *_SECRET_KEY *_PASSWORD *_API_KEY *_ACCESS_KEY *_CREDENTIALS
    """,
    "They describe a job and its share of a machine, and the target changes no result.": """
        AZUREML_* AZ_BATCH* KUBERNETES_* LSB_* OMPI_* PBS_* PMI_* PMIX_* RAY_* SLURM* STEPWELL_*
        *_VISIBLE_DEVICES NVIDIA_*
    """,
}
# From so many names with one first word, a family takes their place and keeps a result small.
_FAMILY_SIZE = 4
_UNIVERSAL_ZONES = frozenset({"", "UTC", "UCT", "GMT", "UTC0", "UNIVERSAL", "ZULU"})


@cache
def _harmless() -> re.Pattern[str]:
    listed = " ".join([*_HARMLESS.values(), *HARMLESS_VARIABLES.values()]).split()
    names = (*listed, *all_facts("pool_variables"))
    return re.compile("|".join(name.replace("*", ".*") for name in names), re.IGNORECASE)


def is_harmless(name: str) -> bool:
    """Tell whether a variable changes no result when a library or a program reads it."""
    return name != COLLATION and _harmless().fullmatch(name) is not None


def summarise(names: Iterable[str]) -> str:
    """Join the names that may count into the subject of one read. It is empty if there are none."""
    kept = {name for name in names if name.startswith(PROGRAM) or not is_harmless(name)}
    starts = {name: name.partition("_")[0] + "_*" for name in kept if re.match(r"\w+_", name)}
    sizes = Counter(starts.values())
    families = {each for each, size in sizes.items() if size >= _FAMILY_SIZE or each in kept}
    single = {name for name in kept if starts.get(name) not in families}
    return "\n".join(sorted(families | single))


def values_of(subject: str, environ: Mapping[str, str], root: str) -> dict[str, str]:
    """Return the variables that a subject covers and that are set. Programs may lie in `root`."""
    present = {name: value for name, value in environ.items() if not is_harmless(name)}
    present |= {ZONE: _zone(environ), COLLATION: _collation(environ)}
    present = {n: v for n, v in present.items() if v or n not in (ZONE, COLLATION)}
    covered: set[str] = set()
    for entry in subject.split("\n") if present else ():
        if entry.startswith(PROGRAM):
            covered |= _spelled_in(_locate(entry[1:], environ, root), frozenset(present))
        elif entry.endswith("*"):
            own = present.keys() - {ZONE, COLLATION}
            covered.update(name for name in own if name.upper().startswith(entry[:-1].upper()))
        else:
            covered.add(entry)
    return {name: present[name] for name in sorted(covered & present.keys())}


def _zone(environ: Mapping[str, str]) -> str:
    """Name the time zone, which the system chooses if no variable does. UTC is the empty name."""
    if (zone := environ.get(ZONE)) is None:
        _, found, zone = os.path.realpath("/etc/localtime").rpartition("/zoneinfo/")
        zone = zone if found else "/".join(dict.fromkeys(time.tzname))
    return "" if zone.removeprefix("Etc/").upper() in _UNIVERSAL_ZONES else zone


def _collation(environ: Mapping[str, str]) -> str:
    """Name the language by which text is sorted. The order of bytes is the empty name."""
    name = environ.get("LC_ALL") or environ.get(COLLATION) or environ.get("LANG") or "C"
    language = name.partition(".")[0]
    return "" if language in ("C", "POSIX") else language


def _locate(program: str, environ: Mapping[str, str], root: str) -> str:
    if "/" in program:
        return os.path.join(root, program)
    paths = (os.path.join(folder, program) for folder in os.get_exec_path(environ))
    return next(filter(os.path.isfile, paths), "")


def _spelled_in(path: str, names: Collection[str]) -> set[str]:
    """Return those of the names that a compiled program spells, and so may pass to `getenv`."""
    with suppress(OSError, ValueError):  # Then the program's own read doesn't hold.
        found = os.stat(path)
        return _search(path, found.st_ctime_ns, frozenset(names))
    return set()


@cache
def _search(path: str, _version: int, names: frozenset[str]) -> set[str]:
    # These two are read inside the C library, so the functions that a program calls give them away.
    signs = {ZONE: rb"\0(localtime|mktime)", COLLATION: rb"\0(strcoll|strxfrm|wcscoll)\0"}
    found = set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        for name in names:
            word = re.escape(os.fsencode(name))
            # A short name turns up in machine code by chance, unless it is a whole string.
            end = rb"[\0)}]" if len(name) > 3 else rb"(?<=[\0({]" + word + rb")[\0)}]"
            if re.search(signs.get(name, word + end), data):
                found.add(name)
    return found
