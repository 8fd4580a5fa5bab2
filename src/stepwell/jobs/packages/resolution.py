"""This module resolves a target's packages, once for each content of what asks for them."""

import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stepwell.config.targets import Target
from stepwell.jobs.packages import tools
from stepwell.jobs.packages.libraries import ONLY_FOR_THE_DRIVER, kit_libraries
from stepwell.jobs.packages.records import FOLDER, Lock, Pin
from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.urls import without_credentials
from stepwell.reuse.tasks import PYTHON
from stepwell.store.store import Store
from stepwell.store.trees import digest_of

_INCLUDE = r"(?m)^\s*(?:- +)?(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(\S+)"
_SOURCES = r"(UV|PIP)_(.*INDEX.*|FIND_LINKS|EXCLUDE_NEWER|TORCH_BACKEND)"
_PACKAGE = "\n[[packages]]\n"
_FAULT = "its packages can't be resolved"
_HINT = "Correct the target's `packages` or `requirements`."


def requirements_file(target: Target, root: Path) -> Path | None:
    if not target.requirements:
        return None
    if not (path := root / os.path.expanduser(target.requirements)).is_file():
        raise UsageError(f"there is no file {target.requirements}", "Correct `requirements`.")
    return path


def lock_of(target: Target, root: Path, store: Store) -> Lock:
    """Give the store's lock for these packages, and make it if there is none."""
    file = requirements_file(target, root)
    named = [file] if file else []
    named += (root / each for each in re.findall(_INCLUDE, "\n".join(target.packages or ())))
    given = tools.variables(target.env).items()
    sources = sorted(
        (name, without_credentials(text))
        for name, text in given
        if re.fullmatch(_SOURCES, name) and not name.endswith(("_USERNAME", "_PASSWORD"))
    )
    machine = PYTHON, sys.platform, os.uname().machine
    key = f"{FOLDER}/locks/{digest_of(machine, target.packages, [*_texts(named)], sources)}"
    lock = serial.loads_or_none(store.volume.get(key), Lock)
    if lock and _has_its_files(lock, root, store):
        return lock
    with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
        new = _Resolver(target, root, store, Path(folder)).resolve(file)
    if lock is None:  # Of runs that begin together, the first decides.
        return serial.loads_or_none(store.volume.create(key, serial.dumps(new)), Lock) or new
    store.volume.put(key, serial.dumps(new))
    return new


def _texts(files: list[Path]) -> Iterator[str]:
    """Yield the content of some files of requirements, and of all that those include."""
    for file in files:
        with suppress(OSError):  # The resolver says what is missing.
            yield (text := _text_of(file))
            included = (file.parent / each for each in re.findall(_INCLUDE, text))
            files += (each for each in map(Path.resolve, included) if each not in files)


def _text_of(file: Path) -> str:
    data = file.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")


def _has_its_files(lock: Lock, root: Path, store: Store) -> bool:
    """Tell whether its wheels are as they were, since one may be built again under its name."""
    with suppress(OSError):
        return all(store.digests.digest(root / path) == e for path, e in lock.files.items())
    return False


class _Resolver:
    """This asks micromamba and uv. Their files lie in a folder that is removed afterwards."""

    def __init__(self, target: Target, root: Path, store: Store, folder: Path) -> None:
        self._target, self._root, self._store, self._folder = target, root, store, folder
        self._lock = Lock()

    def resolve(self, file: Path | None) -> Lock:
        lines, files, given = list(self._target.packages or ()), list[Path](), list[str]()
        if file and file.suffix.lower() in (".yml", ".yaml"):
            of_pip, given = self._resolve_conda(file)
            lines += of_pip
        elif file:
            files.append(file)
        asked = {_normal(re.split(r"[^\w.-]", line)[0]) for line in lines}
        if lines or files:
            self._resolve_pip(lines, files, [name for name in given if name not in asked])
        return self._lock

    def _resolve_conda(self, file: Path) -> tuple[list[str], list[str]]:
        """Return the file's lines for pip, and the libraries that conda provides."""
        from stepwell.config.document import read_plain

        written = read_plain(file)
        if not (isinstance(written, dict) and isinstance(written.get("dependencies"), list)):
            hint = "Write it as conda does, with a list under `dependencies`."
            raise UsageError(f"{file.name} is no conda environment", hint)
        entries = written["dependencies"]
        channels = [e for e in written.get("channels") or ["conda-forge"] if e != "nodefaults"]
        words = [tools.micromamba(), "create", "--dry-run", "--json", "--override-channels"]
        words += (f"--channel={each}" for each in channels)
        words += f"--prefix={self._folder}/env", f"python={PYTHON}"
        words += (each for each in entries if isinstance(each, str))
        answer = self._folder / "answer.json"
        hint = f"Correct {file.name}. Its Python must be {PYTHON}, as the driver's is."
        try:
            self._call(["/bin/sh", "-c", '"$@" > "$0"', answer, *words], hint)
        except UsageError as error:
            said = serial.loads_or_none(answer.read_bytes(), dict) or {}
            logged = (each.get("message", "") for each in said.get("log_history", ()))
            problems = [*said.get("solver_problems", ()), *filter(None, logged)][:10]
            raise UsageError("\n".join([error.message, *problems]), hint) from None
        packages = json.loads(answer.read_bytes())["actions"]["LINK"]
        self._lock.conda = [f"{without_credentials(e['url'])}#{e['md5']}" for e in packages]
        libraries = (e for e in packages if any(re.match(r"python\b", d) for d in e["depends"]))
        of_pip = [
            str(e) for each in entries if isinstance(each, dict) for e in each.get("pip") or ()
        ]
        placed = [re.sub(r"^(-[rc]) *(?=[^/ ])", rf"\1 {file.parent}/", line) for line in of_pip]
        return placed, [_normal(each["name"]) for each in libraries]

    def _resolve_pip(self, lines: list[str], files: list[Path], given: list[str]) -> None:
        answer, variables = self._folder / "pylock.toml", tools.variables(self._target.env)
        words: list[str | Path] = [tools.uv(), "pip", "compile", "--quiet", "--no-header"]
        words += "--python", sys.executable, "--output-file", answer, *files
        if lines:
            # Paths in a file start at its folder, and these are written from the project's.
            words.append(self._file("requirements.txt", map(self._from_root, lines)))
        words += "--excludes", self._file("excludes.txt", ["stepwell", *given])
        words += "--constraints", self._file("stepwell-needs.txt", _own_requirements())
        if any(variables.get(f"{e}_NO_INDEX", "").lower() in ("1", "true") for e in ("UV", "PIP")):
            words.append("--no-index")
        self._call(words, _HINT)
        head, *blocks = answer.read_text("utf-8").split(_PACKAGE)
        self._lock.pylock = _PACKAGE.join([head, *filter(None, map(self._pinned, blocks))])

    def _from_root(self, line: str) -> str:
        found = re.fullmatch(r"(-[rcf]|--(?:requirement|constraint|find-links))[ =]*([^:]+)", line)
        return f"{found[1]} {(self._root / found[2]).as_uri()}" if found else line

    def _pinned(self, block: str) -> str:
        """Note one package of uv's answer, and give its text as a job needs it."""
        package: dict[str, Any] = tomllib.loads(f"[[packages]]\n{block}")["packages"][0]
        if "directory" in package:
            if (self._folder / package["directory"]["path"]).resolve().is_relative_to(self._root):
                return ""  # It is the project's own code, which jobs get anyway.
            raise UsageError(
                f"the package {package['name']} is a folder outside the project",
                "Build a wheel of it, and name that.",
            )

        def local(found: re.Match[str]) -> str:
            written = json.loads(found[2])
            if found[1] == "url" and not written.startswith("file:"):
                return f"url = {json.dumps(without_credentials(written))}"
            place = unquote(written.removeprefix("file://")) if found[1] == "url" else written
            path = os.path.normpath(self._folder / place)
            name = path.removeprefix(f"{self._root}/")
            digest = self._lock.files[name] = self._store.digests.digest(path)
            return f"path = {json.dumps(f'{digest}/{os.path.basename(path)}')}"

        is_git = "vcs" in package
        block = (
            without_credentials(block)
            if is_git
            else re.sub(r'\b(url|path) = (".*?")', local, block)
        )
        version = package.get("version", "unknown")
        self._lock.pins[package["name"]] = Pin(version, digest_of(PYTHON, block.strip())[:32])
        return block

    def _file(self, name: str, lines: Sequence[str] | Iterator[str]) -> Path:
        (path := self._folder / name).write_text("\n".join(lines), "utf-8")
        return path

    def _call(self, words: Sequence[str | Path], hint: str) -> None:
        tools.call(words, _FAULT, hint, env=self._target.env, folder=self._root)


def _own_requirements() -> Iterator[str]:
    """Yield what a job's Stepwell needs, as the target's packages come before its own."""
    from importlib.metadata import requires

    for line in requires("stepwell") or ():
        name = _normal(re.split(r"[^\w.-]", line)[0])
        if "extra" not in line and name not in ONLY_FOR_THE_DRIVER and name in kit_libraries():
            yield line


def _normal(name: str) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)
