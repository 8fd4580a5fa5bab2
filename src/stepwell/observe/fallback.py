"""This module guesses what native code does, for the fallback observer that can't see it."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence

from stepwell.libraries import adapter_for
from stepwell.model.reads import CONNECTION, SPECIAL_PATH
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.paths import FOLDER, look, tidy
from stepwell.observe.hooks.recorder import recorder
from stepwell.observe.scope import UNLISTED, PathScope, resembles_path

_MOST_FILES = 10_000


def note_guesses(mentioned: Sequence[str], modules: Collection[str], scope: PathScope) -> None:
    """Note the files and hosts that the `modules` may reach through the `mentioned` texts."""
    adapters = {name: adapter_for(name) for name in modules}
    for name in (name for name, each in adapters.items() if each.connects_natively):
        recorder.emit(Op.UNCHECKABLE, name, CONNECTION.name)
    # Any library may have a native reader that roams through a folder, unless it is known not to.
    roams = not all(each.opens_files_in_python for each in adapters.values())
    reads_urls = any(each.reads_urls for each in adapters.values())
    for text in dict.fromkeys(part for each in mentioned for part in _candidates(each)):
        if "://" not in text:
            _note_path(text, scope, roams)
        elif reads_urls and (host := _remote(text)):
            recorder.emit(Op.UNCHECKABLE, host, CONNECTION.name)


def _candidates(text: str) -> Iterator[str]:
    if text and "\n" not in text and "\0" not in text:
        yield text.removeprefix("file://")
    if "'" in text or '"' in text:  # SQL has its paths in quotes.
        yield from (found[1] for found in re.findall(r"""(['"])([^'"\n\0]+)\1""", text))


def _remote(url: str) -> str | None:
    """Return the scheme and the host of a remote URL, without credentials."""
    found = re.match(r"(s3a?|gc?s|az|abfss?|hdfs|hf|https?)://(?:[^/]*@)?([^/?#]+)", url)
    return f"{found[1]}://{found[2]}" if found else None


def _note_path(text: str, scope: PathScope, roams: bool) -> None:
    path = scope.canonical(tidy(os.path.join(os.getcwd(), text)))
    if scope.is_on_the_way(path) or scope.ignores(path):
        return
    state = look(path)
    if state is None and "*" in text:
        if roams and resembles_path(text) and " " not in text:
            _note_glob(text, path, scope)
    elif state is not None and state[0] == FOLDER:
        if roams:
            _note_folder(path, scope)
    elif state is not None or (len(text) < 256 and (roams or resembles_path(text))):
        recorder.paths.note(Op.MENTION, path)


def _note_glob(text: str, pattern: str, scope: PathScope) -> None:
    base = os.path.dirname(pattern[: pattern.index("*")])
    if "/" in pattern[len(base) + 1 :]:
        if not scope.is_on_the_way(base) or base == scope.root:
            _note_folder(base, scope)
        return
    recorder.emit(Op.MATCH, base, [os.path.basename(text)])
    recorder.paths.listed(base)
    for path in glob.glob(glob.escape(base) + pattern[len(base) :]):
        recorder.paths.note(Op.MENTION, path)


def _note_folder(top: str, scope: PathScope) -> None:
    count = 0
    for folder, folders, files in os.walk(top):
        folders[:] = [
            name
            for name in folders
            if name + "/" not in UNLISTED and not scope.ignores(f"{folder}/{name}")
        ]
        count += len(files) + 1
        if count > _MOST_FILES:
            recorder.emit(Op.UNCHECKABLE, top, SPECIAL_PATH.name)
            return
        recorder.paths.note(Op.MENTION, folder)
        recorder.emit(Op.MATCH, folder, [])
        recorder.paths.listed(folder)
        for name in files:
            recorder.paths.note(Op.MENTION, f"{folder}/{name}")
