"""What the store keeps of a target's packages."""

import os

from msgspec import Struct

from stepwell.filesystems.paths import INTERNAL

FOLDER = f"{INTERNAL}/packages"
LOGINS_VARIABLE = "STEPWELL_SECRET_LOGINS"  # It has the text of a `.netrc`.


class Pin(Struct, frozen=True):
    """One package as it was resolved. The digest stands for the very files that are installed."""

    version: str
    digest: str


class Lock(Struct, omit_defaults=True):
    """All that a machine needs to install a target's packages, with no further choice."""

    pylock: str = ""  # This is uv's answer, in the format of `pylock.toml`.
    pins: dict[str, Pin] = {}
    files: dict[str, str] = {}  # It names these files of the driver's, each with its digest.
    watched: dict[str, str] = {}  # These files of the project's own packages name what they need.
    folders: list[str] = []  # The modules of those packages lie here.
    conda: list[str] = []  # These are the URLs of conda's packages.

    def listed(self) -> list[str]:
        """Spell the versions for people."""
        conda = (os.path.basename(url).partition("#")[0].rsplit("-", 2) for url in self.conda)
        pins = (f"{name}=={pin.version}" for name, pin in self.pins.items())
        return [*(f"{name}={version}" for name, version, _ in conda), *pins]


class Installed(Struct, omit_defaults=True):
    """What a job has found of one distribution."""

    state: str
    modules: list[str] = []
    plugins: list[tuple[str, str]] = []  # Each is an entry point, after its group.
    programs: list[str] = []


# By the digest of a pin, these are its distributions. One more digest stands for all the others.
Inventory = dict[str, dict[str, Installed]]


def file_key(path: str, digest: str) -> str:
    return f"{FOLDER}/files/{digest}/{os.path.basename(path)}"
