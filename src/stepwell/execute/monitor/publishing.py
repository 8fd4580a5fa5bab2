"""Copying a task's files to a bucket or a folder, where they must stay for it to be reused."""

from pathlib import Path

from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.folder import FolderVolume
from stepwell.fingerprint.files import digest_file
from stepwell.model.reads import Read
from stepwell.model.urls import is_url, without_credentials
from stepwell.reuse.outputs import OUTPUT, file_state
from stepwell.store.store import Store


def publish(store: Store, folder: Path, where: str) -> list[Read]:
    """`where` is a prefix in a bucket, or an absolute path."""

    def put(path: Path) -> Read:
        name = str(path.relative_to(folder))
        target = f"{where}/{name}"
        if not is_url(where):
            FolderVolume(Path(where)).upload(name, path)
            return Read(OUTPUT, target, file_state(str(path)))
        content = digest_file(path)
        store.remote_files.upload(path, target, content)
        return Read(OUTPUT, without_credentials(target), content)

    return concurrently(put, sorted(path for path in folder.rglob("*") if path.is_file()))
