import subprocess
import sys

import pytest

from stepwell.filesystems.volume import open_volume
from stepwell.model.errors import UsageError


def test_paths_open_folders(tmp_path):
    for where in ("a b", str(tmp_path / "a b"), (tmp_path / "a b").as_uri()):
        assert open_volume(where, tmp_path).local_path("k") == tmp_path / "a b/k"


def test_a_bucket_shows_no_credentials(tmp_path, no_cloud):
    volume = open_volume("s3://id:se/cret@team/a b/", tmp_path)
    assert (volume.url(), volume.url("k")) == ("s3://team/a b", "s3://team/a b/k")
    assert volume.local_path("k") is None


@pytest.mark.parametrize(
    "where",
    ["ftp://me:secret@h/x", "https://h/x", "s3://", "s3:///x", "gs://a*/x", "az://c/x?sig=secret"],
)
def test_other_urls_are_refused(tmp_path, where):
    with pytest.raises(UsageError) as caught:
        open_volume(where, tmp_path)
    assert "secret" not in str(caught.value)


def test_local_work_imports_no_network_library():
    code = """
import pathlib, sys
from stepwell.filesystems import patterns, remote, transfers, volume
volume.open_volume("store", pathlib.Path()), remote.Remote().stat_many([])
print(sorted({"obstore", "ssl", "http", "concurrent"} & (set(sys.modules) - before)))
"""
    command = [sys.executable, "-c", f"import sys; before = set(sys.modules){code}"]
    assert subprocess.check_output(command, text=True) == "[]\n"
