"""This module guesses what compiled code does, for the fallback observer that can't see it.

Adapters name the functions through which paths reach the common libraries. These guesses add the
paths that a step spells, which is all there is to go by for any other library.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence

from stepwell.libraries import adapter_for
from stepwell.model.reads import CONNECTION
from stepwell.observe.hooks.journal import Op
from stepwell.observe.hooks.native import note_path
from stepwell.observe.hooks.paths import tidy
from stepwell.observe.hooks.recorder import recorder
from stepwell.observe.scope import PathScope


def note_guesses(mentioned: Sequence[str], modules: Collection[str], scope: PathScope) -> None:
    """Note the files and hosts that the `modules` may reach through the `mentioned` texts."""
    adapters = {name: adapter_for(name) for name in modules}
    for name in (name for name, each in adapters.items() if each.connects_natively):
        recorder.emit(Op.UNCHECKABLE, name, CONNECTION.name)
    # Any library may have a native reader that roams through a folder, unless it is known not to.
    roams = not all(each.shows_its_files for each in adapters.values())
    for text in dict.fromkeys(part for each in mentioned for part in _candidates(each)):
        path = scope.canonical(tidy(os.path.join(os.getcwd(), text.replace("\0", ""))))
        if "://" in text.removeprefix("file://") or scope.is_on_the_way(path):
            continue
        note_path(text, roams)


def _candidates(text: str) -> Iterator[str]:
    """Yield a text, and the pieces of it in quotes, as SQL has its paths."""
    quoted = (found[1] for found in re.findall(r"""(['"])([^'"\n\0]+)\1""", text))
    return (each for each in (text, *quoted) if each.strip("./ "))
