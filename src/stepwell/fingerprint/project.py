"""Tells the user's own code from the interpreter's, the libraries' and Stepwell's."""

import os
import sys
from pathlib import Path

from stepwell.authoring.definitions import defined

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Project:
    """The code that is tracked by its content, as opposed to a version. It may lie anywhere."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._answers: dict[str, bool] = {}
        # All I/O happens here, since the question is also asked inside watched steps.
        standard = os.path.dirname(os.__file__)
        foreign = [_OWN_FOLDER, standard, os.path.join(sys.base_prefix, "bin")]
        if sys.prefix != str(root):
            foreign.append(os.path.join(sys.prefix, "bin"))
        # These packages have a version but no list of files. They count as code and as libraries.
        self.versioned: set[str] = set()
        # So does an installed package that defines steps: it is the user's, however it got here.
        installed = _installed_definers()
        self.versioned.update(installed)
        linked = list(installed.values())
        for entry in map(os.path.abspath, sys.path):
            if _in_library_folder(entry):
                linked += _linked_sources(entry)
            elif entry != standard:
                for metadata in _metadata_folders(entry):
                    names = _installed_names(metadata)
                    foreign += [os.path.join(entry, name) for name in names]
                    self.versioned.update(() if names else _declared_names(metadata))
        self._foreign = _prefixes(foreign + [os.path.realpath(path) for path in foreign])
        self._linked = _prefixes(linked)

    def is_project_file(self, path: str) -> bool:
        """Tell whether code with this file name is the user's. Names like `<string>` are."""
        answer = self._answers.get(path)
        if answer is None:
            answer = self._answers[path] = self._decide(path)
        return answer

    def _decide(self, path: str) -> bool:
        if path.startswith("<"):
            return not path.startswith(("<frozen ", "<built-in"))
        is_normal = path.startswith("/") and "/." not in path and "//" not in path
        path = (path if is_normal else os.path.abspath(path)) + "/"
        if path.startswith(self._linked):
            return True
        return not (path.startswith(self._foreign) or _in_library_folder(path))


def _installed_definers() -> dict[str, str]:
    """Find the folder or file of each installed package that has made a step or a pipeline."""
    found = {}
    # Where it was made matters, since `sw.step(pandas.read_csv)` doesn't make pandas the user's.
    made = (each for each in defined() if _in_library_folder(each._where))
    for name in {str(each.__module__).partition(".")[0] for each in made}:
        module = sys.modules.get(name)
        places = [*getattr(module, "__path__", ()), getattr(module, "__file__", None) or ""]
        if name != "stepwell" and _in_library_folder(places[0]):
            found[name] = os.path.abspath(places[0])
    return found


def _prefixes(paths: list[str]) -> tuple[str, ...]:
    return tuple({path + "/" for path in paths})


def _in_library_folder(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _linked_sources(folder: str) -> list[str]:
    """Find the editable installs that are symbolic links to a working tree."""
    return [
        entry.path
        for entry in _entries(folder)
        if entry.is_symlink() and not _in_library_folder(os.path.realpath(entry.path))
    ]


def _metadata_folders(folder: str) -> list[str]:
    """Find what `pip install --target` leaves in a folder that may also hold the user's code."""
    return [entry.path for entry in _entries(folder) if entry.name.endswith(".dist-info")]


def _installed_names(metadata: str) -> set[str]:
    names = {row.split(",")[0].split("/")[0] for row in _lines(metadata, "RECORD")}
    return {name for name in names if name.strip(".") and not name.endswith(".dist-info")}


def _declared_names(metadata: str) -> list[str]:
    return _lines(metadata, "top_level.txt") or [os.path.basename(metadata).partition("-")[0]]


def _lines(folder: str, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(folder, name).read_bytes()).splitlines()
    except OSError:
        return []
