import os

from stepwell.storage.folder import FolderVolume
from stepwell.store.checkpoints import Checkpoints

NAME = "run/train/0-key"


def on_node(tmp_path, node):
    checkpoints = Checkpoints(FolderVolume(tmp_path / "store"), "checkpoints", tmp_path / node)
    checkpoints.are_copied = True  # as for a bucket
    return checkpoints


def test_empty_folders_and_links_to_folders_reach_the_next_node(tmp_path):
    first, second = on_node(tmp_path, "first"), on_node(tmp_path, "second")
    folder = first.folder(NAME)
    (folder / "logs/empty").mkdir(parents=True)
    for epoch in "1", "2":
        (folder / epoch).mkdir()
        (folder / epoch / "weights").write_text(epoch)
        (folder / "latest").unlink(missing_ok=True)
        (folder / "latest").symlink_to(epoch)
        first.sync(NAME, folder, lambda: None)

    second.restore(NAME)
    folder = second.folder(NAME)
    assert (folder / "logs/empty").is_dir()
    assert os.readlink(folder / "latest") == "2"
    assert [(folder / each / "weights").read_text() for each in ("1", "latest")] == ["1", "2"]
