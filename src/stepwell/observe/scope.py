"""Which paths can be a step's input or output. It goes by what a file is, never by /tmp."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from stepwell.observe.hooks.places import STANDARD, STEPWELL

UNLISTED = frozenset({"__pycache__/", ".stepwell/"})
# Away from the project's root, a folder of that name may as well hold its settings, as with Hydra.
_WANDB_LOGS = (
    r"/wandb/((offline-)?run-\d|latest-run/|debug[^/]*\.log/|settings/|wandb-resume\.json/)"
)

_SYSTEM = r"""
    /etc/(
        ld\.so\..* | localtime | timezone | locale\..* | fonts(/.*)? | mime\.types | os-release
      | lsb-release | debian_version | nsswitch\.conf | hosts | host\.conf | resolv\.conf
      | gai\.conf | passwd | group | services | protocols | machine-id | mtab
      | (ssl|pki|crypto-policies|gcrypt|selinux|python[\d.]*|httpd|apache2?|OpenCL)(/.*)?
      | \w*malloc\.conf | system-fips
    )
  | /(usr/(local/)?)?(lib|lib64|share)/(
        locale(-langpack)? | zoneinfo | fonts | fontconfig | ssl | ca-certificates | terminfo
      | X11 | os-release | python[\d.]* | ([^/]+/)?gconv
    )(/.*)?
  | /(usr|lib|lib64|opt|nix)/.*\.(so(\.[\d.]+)?|dylib)
  | .*/glibc-hwcaps(/.*)?
  | .*\.nb[ci](\.tmp\..*)? | .*\.pyc
  | /var/cache/(fontconfig|ldconfig)(/.*)? | (/System)?/Library/Fonts(/.*)?
  | /usr/(X11|X11R6|lib/openoffice/share/fonts)(/.*)? | .*/share/locale/.*\.mo
  | /(var/)?tmp/polars-\w+(/(spill|file-cache)(/.*)?)?
  | /dev/shm(/(sem\.|torch_|psm_|__KMP_|nccl-|cuda\.).*)?
  | .*/(joblib_memmapping_folder_|torchinductor_|torch-shm-dir-).*
  | .*/(pyvenv\.cfg|pybuilddir\.txt|Modules/Setup(\.local)?|python[\d.]*(\._pth|\.zip))
"""
_CACHES = (
    *("fontconfig", "huggingface", "matplotlib", "numba", "pip", "torch", "torch_extensions"),
    *("uv", "wandb"),
)
_HOME_CACHES = (
    *(".duckdb/extensions", ".fontconfig", ".fonts", ".fonts.conf", ".fonts.conf.d"),
    *(".local/share/fonts", ".config/fontconfig", ".config/wandb", ".matplotlib", ".nv"),
    *(".local/share/wandb", ".triton", "Library/Fonts"),
)
# Such a variable may name a folder that holds data too, so only what the library puts there goes.
_CACHE_VARIABLES = {
    "HF_HOME": ("hub/", "datasets/", "modules/", "xet/", "assets/", "token/", "stored_tokens/"),
    "HF_HUB_CACHE": ("models--", "datasets--", "spaces--", ".locks/", "version.txt/"),
    "MPLCONFIGDIR": ("fontlist-", "tex.cache/"),
    "TORCH_HOME": ("hub/",),
    "TRITON_HOME": (".triton/",),
}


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


@functools.cache
def _libraries(home: str, cache: str, named: tuple[str | None, ...]) -> tuple[str, ...]:
    """The folders of libraries' caches, and those of a virtual or Conda environment's libraries."""
    environments = {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}
    return (
        *(folder + name + "/" for folder in prefixes([cache]) for name in _CACHES),
        *(folder + name + "/" for folder in prefixes([home]) for name in _HOME_CACHES),
        *(folder + name for folder in prefixes(environments) for name in ("lib/", "lib64/")),
        *(
            folder + name
            for value, names in zip(named, _CACHE_VARIABLES.values(), strict=True)
            for folder in prefixes([value] if value else [])
            for name in names
        ),
    )


def _links_from(path: str) -> Iterable[str]:
    yield path
    if os.path.islink(path):
        yield from _links_from(os.path.join(os.path.dirname(path), os.readlink(path)))


class PathScope:
    """Most steps touch no path at all, so the places are looked up on first use."""

    def __init__(self, root: Path, own: Sequence[Path]) -> None:
        self._named_root = os.path.abspath(root)
        self.root = os.path.realpath(root)
        self.wandb = f"{self.root}/wandb/"
        self._own = [os.path.abspath(path) for path in own]

    @functools.cached_property
    def own(self) -> tuple[str, ...]:
        return prefixes(self._own)

    @functools.cached_property
    def _ignored(self) -> tuple[str, ...]:
        home = os.path.expanduser("~")
        variables = tuple(map(os.environ.get, _CACHE_VARIABLES))
        found = _libraries(home, os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", variables)
        inside = self.root + "/"
        if sys.prefix == self.root:
            found = tuple(folder for folder in found if not folder.startswith(inside + "lib"))
        return (*self.own, self.wandb, *(each for each in found if not inside.startswith(each)))

    @functools.cached_property
    def _on_the_way(self) -> set[str]:
        """Resolving a path looks at every folder on the way, and libraries make their caches'."""
        home = os.path.expanduser("~")
        config = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
        ends = [*self._ignored, f"{self.root}/", f"{self._named_root}/", STANDARD, STEPWELL]
        ends += [f"{config}/matplotlib/", *(f"{path}/" for path in _links_from(sys.executable))]
        return {"/", *(path for end in ends for path in ancestors(end))}

    def canonical(self, path: str) -> str:
        if (path + "/").startswith(self._named_root + "/"):
            return self.root + path[len(self._named_root) :]
        return path

    def ignores(self, path: str) -> bool:
        folder = path + "/"
        if folder.startswith(self._ignored):
            return True
        if "/wandb/" in folder and re.search(_WANDB_LOGS, folder.removeprefix(self.root)):
            return True
        if folder.startswith(self.root + "/"):
            rest = folder[len(self.root) :]
            return "/.stepwell/" in rest or rest.endswith("/pyvenv.cfg/")
        return _system().fullmatch(path) is not None

    def is_in_step_folder(self, path: str) -> bool:
        """A step may load what an earlier run left there, which a user can edit or remove."""
        if "/_store/" in path or not any(own.endswith("/_store/local/") for own in self.own):
            return False
        return path.startswith(self.own) and os.path.dirname(path) + "/" not in self.own

    def runs_folder(self, path: str) -> str | None:
        """Give the folder of runs that holds the path, in a store that may have data beside it."""
        for own in self.own if (path + "/").startswith(self.own) else ():
            store, name = os.path.split(folder := own[:-1])
            is_beside = f"{store}/_store/" in self.own and name not in ("_store", ".gitignore")
            if is_beside and (path + "/").startswith(own):
                return folder
        return None

    def is_on_the_way(self, path: str) -> bool:
        """Whether this is a folder whose mere existence says nothing."""
        return path in self._on_the_way

    def subject(self, path: str) -> str:
        if path == self.root:
            return "."
        return path.removeprefix(self.root.rstrip("/") + "/")

    def locate(self, subject: str) -> str:
        return self.root if subject == "." else os.path.join(self.root, subject)


Scope = PathScope  # moved
