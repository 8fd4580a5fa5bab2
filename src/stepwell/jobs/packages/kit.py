"""The kit is the driver's own Stepwell, with what that needs and the programs that install.

Jobs get it through the store, so no index is ever asked for Stepwell.
"""

import base64
import fcntl
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

from stepwell.backends import preamble
from stepwell.filesystems.volume import Volume
from stepwell.fingerprint.files import digest_file
from stepwell.jobs.packages.libraries import kit_libraries
from stepwell.jobs.packages.records import FOLDER
from stepwell.jobs.packages.tools import micromamba, uv
from stepwell.model.errors import StorageError
from stepwell.reuse.tasks import PYTHON
from stepwell.store.trees import digest_of

_OWN_METADATA = ("METADATA", "entry_points.txt")


class Kit:
    """This makes the kit on this machine or in the store, and says how a job starts with it."""

    def __init__(self, *, has_conda: bool) -> None:
        self._programs = [uv(), *([micromamba()] if has_conda else [])]

    def preamble(self, volume: Volume | None) -> list[str]:
        """Give Python's first arguments. Without a volume, the jobs run on this machine."""
        try:
            source = self._upload(volume) if volume else self._install()
        except OSError as error:
            raise StorageError(f"can't pack Stepwell: {error}", "Check the free space.") from error
        packed = base64.urlsafe_b64encode(zlib.compress(Path(preamble.__file__).read_bytes(), 9))
        code = f"import base64,zlib;exec(zlib.decompress(base64.urlsafe_b64decode({packed!r})))"
        return ["-c", code, self._name, quote(source, safe="/:"), PYTHON]

    @cached_property
    def _name(self) -> str:
        sources = [(name, digest_file(path)) for name, path in self._own_files()]
        programs = [os.path.getsize(each) for each in self._programs]
        digest = digest_of(PYTHON, sources, kit_libraries(), programs)
        return f"stepwell-{digest[:20]}-{sys.platform}-{os.uname().machine}"

    def _install(self) -> str:
        kit = Path(preamble.cache(), self._name)
        with open(f"{kit}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not kit.is_dir():
                shutil.rmtree(new := Path(f"{kit}.new"), ignore_errors=True)
                for name, path in self._files():
                    (new / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, new / name)
                new.rename(kit)
        return "here"

    def _upload(self, volume: Volume) -> str:
        key = f"{FOLDER}/{self._name}.zip"
        if volume.sizes([key]) == [None]:
            with tempfile.NamedTemporaryFile() as file:
                options = {"compresslevel": 1, "strict_timestamps": False}
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, **options) as archive:  # type: ignore[call-overload]
                    for name, path in self._files():
                        archive.write(path, name)
                file.flush()
                volume.upload(key, Path(file.name))
        return volume.open_url(key)

    def _own_files(self) -> Iterator[tuple[str, Path]]:
        top = Path(preamble.__file__).parents[1]
        for path in sorted(top.rglob("*")):
            name = str(path.relative_to(top))
            if not re.search("__pycache__|^web/static/", name) and path.is_file():
                yield f"site-packages/stepwell/{name}", path

    def _files(self) -> Iterator[tuple[str, Path]]:
        yield from self._own_files()
        yield from ((f"bin/{os.path.basename(each)}", Path(each)) for each in self._programs)
        for name in ("stepwell", *kit_libraries()):
            for file in metadata.files(name) or ():
                is_inside = file.parts[0] != ".." and file.suffix != ".pyc"
                is_wanted = is_inside if name != "stepwell" else file.name in _OWN_METADATA
                if is_wanted and (path := Path(str(file.locate()))).is_file():
                    yield f"site-packages/{file}", path
