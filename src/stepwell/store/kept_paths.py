"""Where the plain paths in a stored value lead, for a reader outside any step."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stepwell.filesystems.mirror import inside
from stepwell.model import serial
from stepwell.model.values import DIR, IN_PROJECT, JSON, PATHS, Value
from stepwell.store import trees
from stepwell.store.remote_files import is_remote

if TYPE_CHECKING:
    from stepwell.store.store import Store


class KeptPaths:
    """Keeps copies on this machine, which outlast the run. `gc` removes those that are old."""

    def __init__(self, store: "Store", root: Path) -> None:
        self._store = store
        self._root = root

    def path(self, data: Value) -> str:
        """Where the data lies once it is brought."""
        from stepwell.store.encoding.paths import COPIES, relative_place, token_of

        if data.codec == IN_PROJECT:
            return os.path.normpath(self._root / data.place)
        name = COPIES + token_of(data).strip("/{}").partition(":")[2]
        return str(self._store.local / "outputs" / name / "0" / relative_place(data))

    def bring(self, data: Value) -> str:
        """Put the data at its path, unless it lies there as it was stored."""
        store, path = self._store, Path(self.path(data))
        if data.codec == IN_PROJECT:
            return str(path)
        data, top = store.values.expanded(data), store.local / "outputs"
        os.makedirs(home := top / path.relative_to(top).parts[0], exist_ok=True)
        os.utime(home)
        if path.exists():
            if self._holds(path, data):
                return str(path)
            path.rename(inside(top / os.urandom(6).hex(), path.name))  # somebody has edited it
        store.materialise(data, copy := inside(store.scratch / os.urandom(6).hex(), path.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            copy.rename(path)
        except OSError:
            if not path.exists():  # else another run has just brought it
                raise
        return str(path)

    def bring_all(self, value: Value) -> None:
        found = (data for part in value.walk() if part.codec == PATHS for data in part.parts[1:])
        for data in {self.path(each): each for each in found}.values():
            self.bring(data)

    def spelled(self, value: Value, *, in_files: bool = False) -> Value:
        """The value with these paths in what reports show of it. Nothing is unpickled.

        With `in_files`, tables and arrays have them too.
        """

        def spell(part: Value) -> Value | None:
            return self._spelled(part, in_files) if part.codec == PATHS else None

        return trees.rebuilt(value, spell, "")

    def _spelled(self, value: Value, in_files: bool) -> Value:
        from stepwell.store.encoding.formats import FORMATS
        from stepwell.store.encoding.paths import put_back, with_paths

        inner, values = value.parts[0], self._store.values
        paths = dict(zip(value.keys, map(self.path, value.parts[1:]), strict=True))
        quoted = {token: serial.dumps(path).decode()[1:-1] for token, path in paths.items()}
        if inner.codec == JSON:
            text = inner.text or values.read_bytes(inner).decode()
            return trees.json_value(with_paths(text, quoted).encode(), "")
        inner = replace(inner, shown=with_paths(inner.shown, quoted))
        if in_files and (form := FORMATS.get(inner.codec)):
            table = put_back(form.read(io.BytesIO(values.read_bytes(inner))), paths)
            if form.write(table, sink := io.BytesIO()):
                return replace(inner, blob=sink.getvalue(), object="")
        return inner

    def _holds(self, path: Path, data: Value) -> bool:
        files = self._store.local_files
        there = files.folder(path) if data.codec == DIR else files.file(path)
        return there.keys == data.keys and all(
            found.size == stored.size if is_remote(stored) else found.own == stored.own
            for found, stored in zip(there.parts or [there], data.parts or [data], strict=True)
        )
