import os

from stepwell.filesystems.folder import FolderVolume, clone_file
from stepwell.store.checkpoints import Checkpoints

NAME = "run/train/0-key"


def on_node(tmp_path, node):
    checkpoints = Checkpoints(FolderVolume(tmp_path / "store"), tmp_path / node)
    checkpoints.are_copied = True  # A bucket works like this.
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


def test_a_copy_keeps_modes_and_is_made_beside_a_log_that_grows(tmp_path, monkeypatch):
    first, second = on_node(tmp_path, "first"), on_node(tmp_path, "second")
    folder = first.folder(NAME)
    folder.mkdir(parents=True)
    (folder / "log").write_text("")
    (folder / "weights").write_text("large")
    (folder / "weights").chmod(0o600)

    def clone_slowly(source, target):
        clone_file(source, target)
        if source.name == "weights":
            with (folder / "log").open("a") as log:
                log.write("a batch")

    monkeypatch.setattr("stepwell.store.checkpoints.clone_file", clone_slowly)
    first.sync(NAME, folder, lambda: None)

    assert second.restore(NAME)
    assert (second.folder(NAME) / "log").read_text() == "a batch"
    assert (second.folder(NAME) / "weights").stat().st_mode & 0o777 == 0o600
