"""Opening a store, and its parts."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from msgspec import Struct

from stepwell.filesystems.folder import FolderVolume, clone_file
from stepwell.filesystems.locate import open_volume
from stepwell.filesystems.mirror import inside
from stepwell.filesystems.permissions import hand_down, make_folder, make_private
from stepwell.filesystems.territory import IGNORE_ALL, IGNORE_FILE, own_paths
from stepwell.filesystems.territory import INTERNAL as INTERNAL
from stepwell.fingerprint.files import FileDigests
from stepwell.model import serial
from stepwell.model.errors import StorageError
from stepwell.model.names import DEFAULT_STORE
from stepwell.model.values import DIR, EMPTY_FOLDER, Value
from stepwell.store.checkpoints import Checkpoints
from stepwell.store.copies import SharedCopies
from stepwell.store.folders import StepFolders
from stepwell.store.journals import Journals
from stepwell.store.kept_paths import KeptPaths
from stepwell.store.liveness import process_mark
from stepwell.store.local_files import LocalFiles
from stepwell.store.objects import Objects
from stepwell.store.remote_files import RemoteFiles, is_remote
from stepwell.store.results import Results
from stepwell.store.trash import Trash
from stepwell.store.values import Values

FORMAT = 1
_FORMAT_KEY = f"{INTERNAL}/format.json"
_WORKING_FOLDERS = ("scratch", "outputs", "checkpoints")


class _Format(Struct):
    format: int
    salt: str = ""


def concealer(salt: str) -> Callable[[str], str]:
    """A slow salted digest, so that a stored one doesn't give away a weak secret."""

    @cache
    def conceal(text: str) -> str:
        import hashlib

        secret = text.encode(errors="surrogatepass")
        return hashlib.pbkdf2_hmac("sha256", secret, salt.encode(), 50_000).hex()

    return conceal


def _machine_folder() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    try:
        (cache_home / "stepwell").mkdir(parents=True, exist_ok=True)
        if os.access(cache_home / "stepwell", os.W_OK):
            return cache_home / "stepwell"
    except OSError:
        pass
    import tempfile

    return Path(tempfile.gettempdir(), f"stepwell-{os.getuid()}")


def local_folder(store: Path | None) -> Path:
    """For what only this machine needs, and can lose. `store` is None for a bucket."""
    return store / INTERNAL / "local" if store else _machine_folder()


class Store:
    """With `create` the store is made if need be. Without it, opening writes nothing there."""

    def __init__(self, where: str, base: Path, *, create: bool) -> None:
        self.volume = open_volume(where, base)
        self.salt = self._read_format(create).salt
        self.conceal = concealer(self.salt)
        self.folder = self.volume.local_path("")
        self.local = local_folder(self.folder)
        if not create and not os.access(self.local, os.W_OK):
            self.local = _machine_folder()
        self._scratch = self.local / "scratch" / (process_mark() + os.urandom(4).hex())
        self.group = self.volume.group if isinstance(self.volume, FolderVolume) else None
        index = f"digests-{os.uname().nodename}-{os.getuid()}.sqlite"
        self.digests = FileDigests(self.local / index)
        if create and self.group is not None and self.local == local_folder(self.folder):
            with suppress(OSError):  # what needs one of them reports its fault
                make_folder(self.local, self.group)
                hand_down(self.local)
                for name in _WORKING_FOLDERS:
                    make_folder(self.local / name, self.group)
        self.trash = Trash(self.volume, INTERNAL)
        self.objects = Objects(
            self.volume,
            f"{INTERNAL}/objects",
            self.digests,
            self._scratch / "objects",
            self.trash if create else None,
        )
        self.paths = KeptPaths(self, base)
        self.values = Values(self.objects, self.paths)
        self.results = Results(self.volume, INTERNAL)
        self.journals = Journals(self.volume, f"{INTERNAL}/journals", self.values)
        self.checkpoints = Checkpoints(
            self.volume, f"{INTERNAL}/checkpoints", self.local / "checkpoints"
        )
        copies = None
        if isinstance(self.volume, FolderVolume):
            copies = SharedCopies(self.volume, f"{INTERNAL}/copies", self.digests)
        self.folders = StepFolders(self.volume, self.objects, copies)
        self.remote_files = RemoteFiles(
            self.volume, f"{INTERNAL}/versions", self._scratch / "downloads"
        )

    @cached_property
    def own(self) -> list[Path]:
        """The paths whose content is never a step's read."""
        if self.folder is None:
            return [self.local]
        if os.path.basename(os.path.realpath(self.folder)) == DEFAULT_STORE:
            return [self.folder, self.local]
        return [*own_paths(self.folder), self.local]

    @cached_property
    def local_files(self) -> LocalFiles:
        return LocalFiles(self.digests, self.own)

    @cached_property
    def scratch(self) -> Path:
        """A private folder that lasts until `close`."""
        try:
            self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"can't make the folder {self._scratch}: {error.strerror}",
                "Check its permissions and free space, or name another store with --store.",
            ) from error
        return self._scratch

    def materialise(self, data: Value, target: Path) -> None:
        """Put a private copy of a file or folder at the target."""
        if data.codec == DIR:
            target.mkdir(parents=True, exist_ok=True)
            entries = list(zip(data.keys, data.parts, strict=True))
            self.objects.each(lambda e: self.materialise(e[1], inside(target, e[0])), entries)
        elif data.codec == EMPTY_FOLDER:
            target.mkdir(exist_ok=True)
        elif is_remote(data):
            self.remote_files.fetch(data, target)
        else:
            if data.object:
                self.objects.copy_to(data.object, target, private=data.private)
            else:
                if data.private:
                    make_private(target)
                clone_file(data.location, target)
                if data.version and not self.local_files.is_unchanged(data):
                    raise StorageError(f"{data.location} changed during the run", "Run it again.")
            if data.executable:
                target.chmod(target.stat().st_mode | (0o100 if data.private else 0o111))

    def close(self) -> None:
        self.digests.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _read_format(self, create: bool) -> _Format:
        fresh = _Format(FORMAT, os.urandom(16).hex())
        data = self.volume.get(_FORMAT_KEY)
        self.is_new = data is None
        if data is None:
            if not create:
                return fresh
            if self.volume.local_path("") and not self.volume.children(""):
                self.volume.put(IGNORE_FILE, IGNORE_ALL)
            data = self.volume.create(_FORMAT_KEY, serial.dumps(fresh))
        found = serial.loads_or_none(data, _Format)
        if found is None:
            raise StorageError(
                f"{self.volume.url(_FORMAT_KEY)} is damaged",
                "Delete that file. Steps that read environment variables will then run once more.",
            )
        if found.format != FORMAT:
            raise StorageError(
                f"the store {self.volume.url()} has format {found.format}, "
                f"and this Stepwell knows format {FORMAT}",
                "Upgrade Stepwell, or name another store with --store.",
            )
        return found
