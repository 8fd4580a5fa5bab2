"""This module checks whether the paths that loading has depended on are as they were."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec import Struct

from stepwell.fingerprint.files import digest_of
from stepwell.observe.hooks.paths import FOLDER, UNLISTED, State, look, names_in

# A shell changes these from one command to the next.
PASSING_VARIABLES = ("_", "OLDPWD", "SHLVL")


class PathStates(Struct, omit_defaults=True):
    """This says how some paths must be for loading to do what it did before."""

    stamps: dict[str, State] = {}  # Each has its type, size, times and inode.
    links: dict[str, State] = {}  # These have the same, of a link itself.
    types: dict[str, str | None] = {}
    real_folders: set[str] = set()  # These are no links.
    listings: dict[str, str] = {}
    # Modules of these names were sought, and each folder has a digest of what it has of them.
    sought: list[str] = []
    module_folders: dict[str, str] = {}

    def first_change(self) -> str | None:
        """Name a path that isn't as it was."""
        sought = frozenset(self.sought)
        changed = (
            (path for path, state in self.stamps.items() if look(path) != state),
            (path for path, state in self.links.items() if look(path, False) != state),
            (path for path, kind in self.types.items() if type_in(look(path)) != kind),
            (path for path in self.real_folders if type_in(look(path, False)) != FOLDER),
            (
                path
                for path, names in self.listings.items()
                if digest_of_listing(names_in(path)) != names
            ),
            (p for p, e in self.module_folders.items() if digest_of(modules_in(p, sought)) != e),
        )
        return next((path for each in changed for path in each), None)

    def depends_on(self, path: str) -> bool:
        """Tell whether writing to a path could change any of these."""
        folder, name = os.path.split(path)
        is_module = folder in self.module_folders and name.partition(".")[0] in self.sought
        is_listed = not self.listings.keys().isdisjoint(map(str, Path(path).parents))
        is_known = path in self.stamps or path in self.links or path in self.types
        return is_module or is_listed or is_known


def type_in(state: State) -> str | None:
    return state and state[0]


def digest_of_listing(names: Iterable[str] | None) -> str:
    return "" if names is None else digest_of(sorted(set(names) - UNLISTED))


def modules_in(folder: str, sought: Collection[str]) -> list[str]:
    """List the files and folders from which one of these names could be imported."""
    found = []
    for name in names_in(folder) or ():
        if name[:-1] in sought and name.endswith("/"):
            is_package = os.path.exists(f"{folder}/{name}__init__.py")
            found.append(name + "__init__.py" * is_package)
        elif name.partition(".")[0] in sought and name.endswith((".py", ".pyc", ".so")):
            found.append(name)
    return sorted(found)
