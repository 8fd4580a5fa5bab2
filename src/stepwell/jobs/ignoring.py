"""Which files of a project stay behind when it is shipped."""

import os
import re
import subprocess
from codecs import BOM_UTF8
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from stepwell.reuse.left_behind import IGNORE_FILE

# The config may hold secrets, and a job needs none of these.
_TOOLING = [".git", ".hg", "/stepwell.yaml", ".*_cache/", ".ipynb_checkpoints/"]
_CREDENTIALS = r"""(?xi)(^|/)(
    \.env(rc|[._-][^/]*)? | [^/]*\.(env|pem|key|p12|pfx|ppk|jks|keytab|tfstate|kubeconfig)
  | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | \.(aws|azure|gnupg|kube|ssh)(/.*)? | \.config/gcloud(/.*)?
  | [._]netrc | \.(boto|databrickscfg|git-credentials|my\.cnf|npmrc|pgpass|pypirc|s3cfg|vault-token)
  | \.docker/config\.json | \.dvc/config\.local | kaggle\.json | kubeconfig | rclone\.conf
  | \.?(credentials|secrets?)(\.(json|ya?ml|toml|ini|cfg))? | client_secret[^/]*\.json
  | (credentials|secrets)[._-][^/]*\.(json|ya?ml|toml|ini|cfg) | (credentials|[^/]*accessKeys)\.csv
  | \.?(credentials|secrets)/[^/]*(?<!\.py) | [^/]*(api_?key|[._-]token)\.txt | token\.json
  | \.?huggingface/(stored_)?tokens? | \.(dockercfg|htpasswd|token|(\w+_)token)
)$"""
_PRIVATE_KEY = rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[\w+/:-]{8}"
_KEY_BYTES = range(100, 16_000)
_KEY_SUFFIXES = ("", ".asc", ".json", ".p8", ".txt", ".yaml", ".yml")


class _File(NamedTuple):
    """The patterns of one ignore file."""

    base: Path
    lines: list[str]
    spec: GitIgnoreSpec

    def deciding(self, path: Path, is_folder: bool) -> str:
        """The pattern that decides on the path, or "" if none speaks of it."""
        index = self.spec.check_file(f"{path.relative_to(self.base)}{'/' * is_folder}").index
        return "" if index is None else self.lines[index]


def _is_valid(pattern: str) -> bool:
    """For git, a pattern that isn't valid matches nothing."""
    try:
        return any(
            each.include is not None for each in GitIgnoreSpec.from_lines([pattern]).patterns
        )
    except (ValueError, re.error):
        return False


def _patterns(base: Path, lines: list[str]) -> _File:
    lines = list(filter(_is_valid, lines))
    return _File(base, lines, GitIgnoreSpec.from_lines(lines))


def _read(base: Path, name: str) -> list[_File]:
    if not (base / name).is_file():
        return []
    data = (base / name).read_bytes()
    is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = data.decode("utf-16", "replace") if is_wide else os.fsdecode(data.removeprefix(BOM_UTF8))
    return [_patterns(base, text.splitlines())]


def _names(pattern: str, path: Path, is_folder: bool) -> bool:
    """Whether a `!` pattern matches the path itself, and not only a folder that holds it."""
    pattern = pattern.rstrip()
    last = re.sub(r"\\(.)", r"[\1]", pattern[1:].rstrip("/").rpartition("/")[2])
    return fnmatchcase(path.name, last) and (is_folder or not pattern.endswith("/"))


@cache
def _git_says(top: Path, *words: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        asked = subprocess.run(["git", *words], cwd=top, capture_output=True, timeout=10)
        return os.fsdecode(asked.stdout).strip()
    return ""


def _outer_files(root: Path) -> list[_File]:
    """The user's global rules, the repository's own, and those of the folders above the root."""
    top = next((each for each in [root, *root.parents] if (each / ".git").exists()), root)
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    everywhere = _git_says(top, "config", "--path", "core.excludesFile") or f"{config}/git/ignore"
    exclude = ".git/info/exclude"
    if (top / ".git").is_file():  # A worktree or a submodule has it elsewhere.
        exclude = _git_says(top, "rev-parse", "--git-path", "info/exclude")
    files = _read(top, exclude)
    for folder in reversed([each for each in root.parents if each.is_relative_to(top)]):
        files += _read(folder, ".gitignore")
    # A project may well live in a folder that a repository around it ignores.
    return [*_read(root, everywhere), *(f for f in files if not _ignores_folder(f, root))]


def _ignores_folder(file: _File, folder: Path) -> bool:
    return file.base != folder and file.deciding(folder, True)[:1] not in ("", "!")


@cache
def _is_private_key(path: Path, version: int) -> bool:
    with suppress(OSError):
        return re.search(_PRIVATE_KEY, path.read_bytes()) is not None
    return False


def holds_credentials(path: Path, root: Path) -> bool:
    """Whether its name says so, or the name of the file that it links to, or its content."""
    target = os.path.basename(os.path.realpath(path)) if path.is_symlink() else ""
    if any(re.search(_CREDENTIALS, name) for name in (str(path.relative_to(root)), target)):
        return True
    if path.suffix not in _KEY_SUFFIXES or not path.is_file():
        return False
    status = path.stat()
    return status.st_size in _KEY_BYTES and _is_private_key(path, status.st_mtime_ns)


class Rules(NamedTuple):
    """The rules in force in one folder. Later files overrule earlier ones."""

    root: Path
    git: list[_File]
    ours: list[_File]
    is_ignored: bool = False  # the folder itself, from which only what is asked for goes

    @classmethod
    def around(cls, root: Path) -> "Rules":
        return cls(root, _outer_files(root), [_patterns(root, _TOOLING)])

    def inside(self, folder: Path, is_ignored: bool = False) -> "Rules":
        git, ours = _read(folder, ".gitignore"), _read(folder, IGNORE_FILE)
        return Rules(self.root, self.git + git, self.ours + ours, is_ignored)

    def is_tooling(self, path: Path, is_folder: bool) -> bool:
        return bool(self.ours[0].deciding(path, is_folder))

    def stays(self, path: Path, is_folder: bool) -> bool:
        ours = next(filter(None, (f.deciding(path, is_folder) for f in reversed(self.ours))), "")
        if not ours.startswith("!"):
            is_private = not is_folder and holds_credentials(path, self.root)
            return bool(ours) or is_private or self.is_ignored or self._git_ignores(path, is_folder)
        # `!conf/` or `!*.json` brings back neither `conf/.git` nor a key.
        asked = ours[1:].strip().rstrip("/")
        if asked.rpartition("/")[2] == path.name or re.search(_CREDENTIALS, asked):
            return False
        if self.is_tooling(path, is_folder):
            return not self.is_tooling(self.root / asked.lstrip("/"), True)
        return not is_folder and holds_credentials(path, self.root)

    def asks_within(self, folder: Path) -> bool:
        """Whether a `!` pattern of ours spells a path through the folder."""
        for file in self.ours:
            way = folder.relative_to(file.base).parts
            for line in (line for line in file.lines if line.startswith("!")):
                parts = line[1:].strip().strip("/").split("/")
                pairs = zip(way, parts, strict=False)
                is_longer = len(parts) > len(way) or "**" in parts[1:]
                if is_longer and parts[0] != "**" and all(fnmatchcase(*each) for each in pairs):
                    return True
        return False

    def _git_ignores(self, path: Path, is_folder: bool) -> bool:
        for file in reversed(self.git):
            pattern = file.deciding(path, is_folder)
            # To git, bringing a folder back says nothing of what is in it.
            if pattern and (pattern[0] != "!" or _names(pattern, path, is_folder)):
                return pattern[0] != "!"
        return False
