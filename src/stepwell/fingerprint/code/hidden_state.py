"""Says which calls into libraries are known to leave nothing behind in the process.

Any other call may change what later code computes. So at import it counts as set-up, and a map's
item that can make one gets a process of its own.
"""

import re
import sys

from stepwell.libraries import adapter_for

# These standard modules compute from their arguments, or act on files and processes, which are
# observed. Those in the last line have settings, which Stepwell compares before and after.
_STANDARD = frozenset(
    """
    __future__ abc argparse array ast asyncio base64 binascii bisect builtins bz2 calendar cmath
    codecs collections colorsys concurrent configparser contextlib contextvars copy dataclasses
    datetime difflib enum errno fcntl fnmatch fractions functools gc genericpath getpass
    glob graphlib gzip hashlib heapq hmac html http importlib inspect io ipaddress itertools json
    keyword lzma math mmap multiprocessing numbers operator os pathlib pdb pickle pkgutil platform
    posix posixpath pprint queue re reprlib secrets shlex shutil socket sqlite3 stat statistics
    string struct subprocess sys tarfile tempfile textwrap thread threading time timeit tomllib
    traceback types typing unicodedata urllib uuid wave weakref xml zipfile zlib zoneinfo
    csv decimal locale logging random warnings
    """.split()  # noqa: SIM905
)
# The standard library is finite, so the setters in those modules can be told by their names.
_STANDARD_SETTER = re.compile(
    r"(un)?register\w*|(un)?set(?!default$|attr$|item$|Level$|Formatter$|locale$|context$)\w+"
    r"|enable|disable|install\w*|add\w+hook|chroot|dup2|nice|putenv|reload|sched_set\w+|tzset|umask"
)
_LIBRARY_SETTER = re.compile(r"(un)?register\w*|set_(?!index|axis|column)\w+|enable\w*|disable\w*")


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def keeps_no_state(package: str) -> bool:
    """Tell whether only the known setters of a library or a standard module leave anything."""
    if package in sys.stdlib_module_names:
        return package.lstrip("_") in _STANDARD
    return package == "stepwell" or adapter_for(package).keeps_no_state


def leaves_nothing(name: str) -> bool:
    """Tell whether a call of this dotted name is known to leave no state that goes unnoticed."""
    package, *below = name.split(".")
    if not keeps_no_state(package):
        return False
    if is_standard(package):
        return package in ("logging", "builtins") or not any(map(_STANDARD_SETTER.fullmatch, below))
    adapter = adapter_for(package)
    if any(re.match(pattern, name) for pattern in adapter.non_setter_patterns):
        return True
    is_listed = any(re.match(pattern, name) for pattern in adapter.setter_patterns)
    return not (is_listed or any(map(_LIBRARY_SETTER.fullmatch, below)))
