"""`display`, `plt.show` and `input` in the steps of a notebook, which only its kernel can reach."""

import base64
import builtins
import getpass
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn

from stepwell.authoring.context import current_task

_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/svg+xml": "svg"}
_TYPES = {suffix: kind for kind, suffix in _SUFFIXES.items()}


def notebook_shell() -> Any:
    """None outside a Jupyter kernel and its forks."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def keep_displays() -> None:
    """In a task's process: pictures go to `output_dir`, and anything else to the log."""
    if shell := notebook_shell():
        shell.display_pub.publish = _keep
        shell.display_pub.clear_output = lambda wait=False: None
        # The kernel's own would wait for ever.
        builtins.input = getpass.getpass = _no_input
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")  # or the step would draw on what the cell has left open


def _no_input(*_: object, **__: object) -> NoReturn:
    raise EOFError("a step has no input; ask in a cell, and pass the answer as a parameter")


def _keep(data: Mapping[str, Any], *_: object, **__: object) -> None:
    kind = next((kind for kind in _SUFFIXES if kind in data), None)
    if kind is None:
        print(data.get("text/plain", ""))
        return
    picture = data[kind]
    if isinstance(picture, str):
        picture = picture.encode() if kind == "image/svg+xml" else base64.b64decode(picture)
    folder = current_task().folder("out")
    for number in count(1):
        name = f"display-{number}.{_SUFFIXES[kind]}"
        with suppress(FileExistsError), open(folder / name, "xb") as file:
            file.write(picture)
            return


def picture_number(path: str) -> int:
    """In what order the step displayed this output file, or 0 if it didn't."""
    found = re.fullmatch(rf"display-(\d+)\.({'|'.join(_TYPES)})", path)
    return int(found[1]) if found else 0


def show_picture(path: str, picture: bytes) -> None:
    kind = _TYPES[path.rpartition(".")[2]]
    text = picture if kind == "image/svg+xml" else base64.b64encode(picture)
    notebook_shell().display_pub.publish({kind: text.decode(errors="replace"), "text/plain": path})
