"""Which paths can be a step's input or output. It goes by what a file is, never by /tmp."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from stepwell.observe.hooks.places import STANDARD, STEPWELL

UNLISTED = frozenset({"__pycache__/", ".stepwell/", "wandb/"})

_SYSTEM = r"""
    /etc/(
        ld\.so\..* | localtime | timezone | locale\..* | fonts(/.*)? | mime\.types | os-release
      | lsb-release | debian_version | nsswitch\.conf | hosts | host\.conf | resolv\.conf
      | gai\.conf | passwd | group | services | protocols | machine-id | mtab
      | (ssl|pki|crypto-policies|gcrypt|selinux|python[\d.]*|httpd|apache2?|OpenCL)(/.*)?
      | [a-z]*malloc\.conf | system-fips
    )
  | /(usr/(local/)?)?(lib|lib64|share)/(
        locale(-langpack)? | zoneinfo | fonts | fontconfig | ssl | ca-certificates | terminfo
      | X11 | os-release | python[\d.]* | ([^/]+/)?gconv
    )(/.*)?
  | /(usr|lib|lib64|opt|nix)/.*\.(so(\.[\d.]+)?|dylib)
  | .*/glibc-hwcaps(/.*)?
  | /var/cache/(fontconfig|ldconfig)(/.*)? | /usr/X11R6(/.*)? | (/System)?/Library/Fonts(/.*)?
  | /dev/shm(/(sem\.|torch_|psm_|__KMP_|nccl-|cuda\.).*)?
  | .*/(joblib_memmapping_folder_|torchinductor_|torch-shm-dir-).*
  | .*/(pyvenv\.cfg|pybuilddir\.txt|Modules/Setup\.local|python[\d.]*(\._pth|\.zip))
"""
_CACHES = (
    *("fontconfig", "huggingface", "matplotlib", "numba", "pip", "torch", "torch_extensions"),
    *("uv", "wandb"),
)
_HOME_CACHES = (
    *(".duckdb/extensions", ".fontconfig", ".fonts", ".fonts.conf", ".fonts.conf.d"),
    *(".local/share/fonts", ".config/fontconfig", ".config/wandb", ".matplotlib", ".nv"),
    *(".triton", "Library/Fonts"),
)
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"),
    *("TORCH_HOME", "TRITON_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
)


@functools.cache
def _system() -> re.Pattern[str]:
    return re.compile(_SYSTEM, re.VERBOSE | re.DOTALL)


def prefixes(paths: Iterable[str | Path]) -> tuple[str, ...]:
    """For `(path + "/").startswith(...)`: the paths as they are named, and as they really are."""
    named = {os.path.abspath(path) for path in paths}
    return tuple({path.rstrip("/") + "/" for path in named | set(map(os.path.realpath, named))})


def ancestors(path: str) -> Iterable[str]:
    while path := path.rpartition("/")[0]:
        yield path


class Scope:
    """Make it, and ask it, only where its own look-ups aren't being watched."""

    def __init__(self, root: Path, own: Sequence[Path]) -> None:
        self._named_root = os.path.abspath(root)
        self.root = os.path.realpath(root)
        self.own = prefixes(own)
        home = os.path.expanduser("~")
        cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
        folders = [
            *(f"{cache}/{name}" for name in _CACHES),
            *(f"{home}/{name}" for name in _HOME_CACHES),
            *(os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)),
            # In a virtual or Conda environment these hold nothing but libraries.
            *(
                f"{prefix}/{name}"
                for prefix in {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local", self.root}
                for name in ("lib", "lib64")
            ),
        ]
        inside = self.root + "/"
        self._ignored = self.own + tuple(
            folder for folder in prefixes(folders) if not inside.startswith(folder)
        )
        # Resolving a path looks at every folder on the way, and libraries make their caches'.
        ends = [*self._ignored, inside, self._named_root + "/", STANDARD, STEPWELL, sys.executable]
        config = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
        self._on_the_way = {"/", *(path for end in ends for path in ancestors(end))}
        self._on_the_way |= {config, f"{config}/matplotlib", f"{home}/.duckdb", sys.executable}

    def canonical(self, path: str) -> str:
        if (path + "/").startswith(self._named_root + "/"):
            return self.root + path[len(self._named_root) :]
        return path

    def ignores(self, path: str) -> bool:
        folder = path + "/"
        if folder.startswith(self._ignored):
            return True
        if folder.startswith(self.root + "/"):
            rest = folder[len(self.root) :]
            return "/wandb/" in rest or "/.stepwell/" in rest or rest.endswith("/pyvenv.cfg/")
        return "/wandb/" in folder or _system().fullmatch(path) is not None

    def is_on_the_way(self, path: str) -> bool:
        """Whether this is a folder whose mere existence says nothing."""
        return path in self._on_the_way

    def subject(self, path: str) -> str:
        if path == self.root:
            return "."
        return path.removeprefix(self.root.rstrip("/") + "/")

    def locate(self, subject: str) -> str:
        return self.root if subject == "." else os.path.join(self.root, subject)
