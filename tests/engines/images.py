"""These images are made from this machine's files, since the tests can reach no public registry."""

import compileall
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from servers.processes import BINARIES

import stepwell

PYTHON_IMAGE = "localhost/stepwell-python:test"
SHELL_IMAGE = "localhost/stepwell-shell:test"

_PYTHON = f"python{sysconfig.get_python_version()}"
_PACKAGES = f"usr/local/lib/{_PYTHON}/site-packages"
# Jobs here have plain keys, so they must work without these, which would add 50 MB to an image.
_LOGIN_LIBRARIES = ("azure-identity", "botocore")
_UNUSED = r"site-packages|test|idlelib|ensurepip|lib2to3|tkinter|config-.*|_tkinter.*|.*\.opt-.*"

# By path in the image: a file to copy, a link's text, or a file's content.
Files = Mapping[str, Path | str | bytes]


@dataclass(frozen=True)
class Image:
    layers: tuple[bytes, ...]
    command: tuple[str, ...] = ("sh",)
    entrypoint: tuple[str, ...] = ()

    def plus(self, files: Files) -> "Image":
        return Image((*self.layers, _layer(files)), self.command, self.entrypoint)

    @property
    def config(self) -> bytes:
        """Its digest is the image's id."""
        settings = {"Env": ["PATH=/usr/local/bin:/bin"], "Cmd": self.command}
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": settings | {"Entrypoint": self.entrypoint},
            "rootfs": {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]},
        }
        return json.dumps(config).encode()

    def archive(self, name: str) -> bytes:
        """Write the image as `docker save` would."""
        layers = {f"{index}.tar": layer for index, layer in enumerate(self.layers)}
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": list(layers)}]
        listing = json.dumps(manifest).encode()
        return _layer({"manifest.json": listing, "config.json": self.config, **layers})


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@cache
def shell_image() -> Image:
    """This image has BusyBox and no Python. Its entry point is one that Stepwell must go around."""
    busybox = Path(shutil.which("busybox") or "/bin/busybox")
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    links = {f"bin/{name}": "busybox" for name in applets}
    accounts = {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n", "root/.keep": b"", "tmp/.keep": b""}
    return Image((_layer(links | accounts | {"bin/busybox": busybox}),), entrypoint=("false",))


def python_image() -> Image:
    """This image has this interpreter, Stepwell as it is now, and its dependencies as here."""
    source = Path(stepwell.__file__).parent
    compileall.compile_dir(source, quiet=2)
    own = metadata.distribution("stepwell")
    described = {
        f"{_PACKAGES}/{file}": Path(file.locate())
        for file in own.files or ()
        if file.name in ("METADATA", "entry_points.txt")
    }
    base = Image((*shell_image().layers, _python_layer()), entrypoint=("false",))
    return base.plus(described | dict(_tree(source, f"{_PACKAGES}/stepwell")))


def plain_python_image() -> Image:
    """This image has this interpreter, and no library."""
    files = _python_files(
        _required_by("stepwell")
    )  # The system's part of what wheels expect stays.
    return Image(
        (*shell_image().layers, _layer({k: v for k, v in files.items() if _PACKAGES not in k}))
    )


def _python_layer() -> bytes:
    libraries = _required_by("stepwell")
    versions = sorted((name, library.version) for name, library in libraries.items())
    key = digest(repr([sys.version, versions, Path(__file__).read_bytes()]).encode())[-16:]
    kept = BINARIES.parent / "images" / f"{_PYTHON}-{key}.tar"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        for old in kept.parent.glob(f"{_PYTHON}-*.tar"):
            old.unlink()
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_bytes(_layer(_python_files(libraries)))
        partial.rename(kept)
    return kept.read_bytes()


def _python_files(libraries: Mapping[str, metadata.Distribution]) -> Files:
    interpreter = Path(sys.executable).resolve()
    files: dict[str, Path | str] = {
        f"usr/local/bin/{_PYTHON}": interpreter,
        "usr/local/bin/python3": _PYTHON,
        "usr/local/bin/python": _PYTHON,
        f"usr/local/lib/{_PYTHON}/dist-packages": "site-packages",  # for Debian's interpreter
        "etc/ssl/certs/ca-certificates.crt": Path("/etc/ssl/certs/ca-certificates.crt"),
    }
    files.update(_tree(Path(sysconfig.get_path("stdlib")), f"usr/local/lib/{_PYTHON}", _UNUSED))
    for library in libraries.values():
        for file in library.files or ():
            if file.parts[0] != ".." and (path := Path(file.locate())).exists():
                files[f"{_PACKAGES}/{file}"] = path
                if path.suffix == ".py" and compileall.compile_file(path, quiet=2):
                    compiled = f"__pycache__/{path.stem}.{sys.implementation.cache_tag}.pyc"
                    files[f"{_PACKAGES}/{file.parent / compiled}"] = path.parent / compiled
    native = [path for name, path in files.items() if name.endswith(".so")]
    linked = subprocess.run(["ldd", interpreter, *native], capture_output=True, text=True).stdout
    for arrow, path in re.findall(r"(=> |\t)(/\S+) \(", linked):
        files[f"usr/lib/{Path(path).name}" if arrow == "=> " else path[1:]] = Path(path)
    return files


def _required_by(name: str) -> dict[str, metadata.Distribution]:
    found = {}
    for requirement in map(Requirement, metadata.requires(name) or ()):
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and requirement.name not in _LOGIN_LIBRARIES:
            found[requirement.name] = metadata.distribution(requirement.name)
            found |= _required_by(requirement.name)
    return found


def _tree(folder: Path, inside: str, unused: str = "") -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        if re.fullmatch(unused, path.name):
            continue
        if path.is_dir():
            yield from _tree(path, f"{inside}/{path.name}", unused)
        elif path.is_file():
            yield f"{inside}/{path.name}", path


def _layer(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for folder in sorted({str(up) for name in files for up in Path(name).parents} - {"."}):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755
            archive.addfile(entry)
        for name, source in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode, content = 0o755, b""
            if isinstance(source, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, source
            elif isinstance(source, Path):
                # Compiled modules count only while their sources keep their times.
                entry.mtime, content = int(source.stat().st_mtime), source.read_bytes()
            else:
                content = source
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
