"""Makes displays and prompts work in the steps of a notebook, which only its kernel can reach."""

import base64
import builtins
import getpass
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn

from stepwell.authoring.context import current_task
from stepwell.libraries import loaded_adapters, notebook

_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/svg+xml": "svg"}
_TYPES = {suffix: kind for kind, suffix in _SUFFIXES.items()}


def keep_displays() -> None:
    """Send the pictures that a task displays to its `output_dir`, and anything else to its log."""
    if running := notebook():
        running.divert(_keep)
        builtins.input = getpass.getpass = _no_input  # The kernel's own would wait for ever.
        for adapter in loaded_adapters().values():
            if adapter.discard_drawings:
                adapter.discard_drawings()


def _no_input(*_: object, **__: object) -> NoReturn:
    raise EOFError("a step has no input; ask in a cell, and pass the answer as a parameter")


def _keep(data: Mapping[str, Any]) -> None:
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
    """Return the position of this output file among those that the step displayed, or else 0."""
    found = re.fullmatch(rf"display-(\d+)\.({'|'.join(_TYPES)})", path)
    return int(found[1]) if found else 0


def show_picture(path: str, picture: bytes) -> None:
    """Show in the notebook a picture that a step has displayed."""
    kind = _TYPES[path.rpartition(".")[2]]
    text = picture if kind == "image/svg+xml" else base64.b64encode(picture)
    if running := notebook():
        running.show({kind: text.decode(errors="replace"), "text/plain": path})
