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
from stepwell.observe.hooks.journal import UNVOUCHED

# A name with this in front is a program, and stands for all the variables that its file spells.
PROGRAM = "@"
# This stands for the order in which programs sort text, which three variables decide.
COLLATION = "LC_COLLATE"

# Each entry says why those variables change no result. `*` stands for any text.
_HARMLESS = {
    "They describe the terminal, or how output looks there.": """
        CLICOLOR CLICOLOR_FORCE COLORFGBG COLORTERM COLUMNS DISPLAY EDITOR FORCE_COLOR GREP_COLOR*
        GCC_COLORS INSIDE_EMACS ITERM_* JPY_* JUPYTER_* LESS LESSOPEN LESSCLOSE LINES LSCOLORS
        LS_COLORS MANPAGER NO_COLOR PAGER PS1 PS2 PS4 PYCHARM_* PYTHON_COLORS STY TERM TERMCAP
        TERMINFO* TERM_PROGRAM* TERM_SESSION_ID TMUX TMUX_PANE TTY_COMPATIBLE TTY_INTERACTIVE VISUAL
        VSCODE_* WAYLAND_DISPLAY WT_SESSION
    """,
    "They say that CI is running.": """
        BUILDKITE CI CIRCLECI CONTINUOUS_INTEGRATION GITHUB_ACTIONS GITLAB_CI JENKINS_URL
        PYTEST_CURRENT_TEST TF_BUILD TRAVIS
    """,
    "They say where the user's files lie. The files themselves count.": """
        APPDATA HOME HOSTNAME LOCALAPPDATA MAIL OLDPWD PWD SHELL SHLVL SUDO_*
        TEMP TMP TMPDIR USERPROFILE XDG_* _ DBUS_* SSH_* GPG_*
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
        ALL_PROXY FTP_PROXY HTTP*_PROXY NO_PROXY *_proxy *_CA_BUNDLE SSL_CERT_* SSLKEYLOGFILE NETRC
        DO_NOT_TRACK *_TELEMETRY* *_TOKEN *_SECRET *_SECRET_KEY *_PASSWORD *_API_KEY *_ACCESS_KEY
        *_ACCESS_KEY_ID *_CREDENTIALS
    """,
    "They give a task its share of a machine, and the target changes no result.": """
        STEPWELL_* *_VISIBLE_DEVICES
    """,
}
# A team's own library may pick its data by one of these, and then they do count.
_HARMLESS_TO_KNOWN_LIBRARIES = {
    "They say who the user is.": "LNAME LOGNAME USER USERNAME",
    "They say which job of CI is running.": """
        BITBUCKET_* BUILDKITE_* BUILD_ID BUILD_NUMBER BUILD_URL CIRCLE_* CI_* CODEBUILD_* GITHUB_*
        GITLAB_* JENKINS_* PYTEST_* RUNNER_* TRAVIS_*
    """,
    "They are a cloud's logins and addresses.": """
        AWS_* AZURE_* CLOUDSDK_* GCE_* GOOGLE_* IDENTITY_* MSI_*
    """,
    "They describe a job of an engine.": """
        AZUREML_* AZ_BATCH* KUBERNETES_* LSB_* NVIDIA_* OMPI_* PBS_* PMI_* PMIX_* RAY_* SLURM*
    """,
}
# These tokens are a model's, and no logins.
_NOT_HARMLESS = rf"{COLLATION}|(.*_)?(PAD|[BE]OS|UNK|SEP|CLS|MASK|STOP|START|END|PER|MAX)_TOKEN"
# From so many names with one first word, a family takes their place and keeps a result small.
_FAMILY_SIZE = 4
_UNIVERSAL_ZONES = frozenset({"", "UTC", "UCT", "GMT", "UTC0", "UNIVERSAL", "ZULU"})


@cache
def _harmless(to_anyone: bool) -> re.Pattern[str]:
    tables = [_HARMLESS, HARMLESS_VARIABLES, *[_HARMLESS_TO_KNOWN_LIBRARIES] * (not to_anyone)]
    listed = " ".join(names for table in tables for names in table.values()).split()
    names = (name.replace("*", ".*") for name in (*listed, *all_facts("pool_variables")))
    return re.compile(f"(?!(?:{_NOT_HARMLESS})$)(?:{'|'.join(names)})")


def is_harmless(name: str) -> bool:
    """Tell whether a variable changes no result when a library or a program reads it.

    A name that starts with `UNVOUCHED` was read by a library that nothing vouches for.
    """
    bare = name.removeprefix(UNVOUCHED)
    return _harmless(to_anyone=bare != name).fullmatch(bare) is not None


def summarise(names: Iterable[str]) -> str:
    """Join the names that may count into the subject of one read. It is empty if there are none."""
    kept = {n.removeprefix(UNVOUCHED) for n in names if n.startswith(PROGRAM) or not is_harmless(n)}
    # A family covers only the names that are harmless to nobody.
    covered = (name for name in kept if re.match(r"\w+_", name) and not is_harmless(name))
    starts = {name: name.partition("_")[0] + "_*" for name in covered if name != COLLATION}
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
    entries = subject.split("\n")
    named = {name: environ[name] for name in (environ.keys() & entries) - {ZONE, COLLATION}}
    for entry in entries if present else ():
        if entry.startswith(PROGRAM):
            covered |= _spelled_in(_locate(entry[1:], environ, root), frozenset(present))
        elif entry.endswith("*"):
            own = present.keys() - {ZONE, COLLATION}
            covered.update(name for name in own if name.upper().startswith(entry[:-1].upper()))
        else:
            covered.add(entry)
    return dict(sorted((named | {n: present[n] for n in covered & present.keys()}).items()))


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
            is_there = name in signs or data.find(os.fsencode(name)) >= 0
            if is_there and re.search(signs.get(name, word + end), data):
                found.add(name)
    return found
