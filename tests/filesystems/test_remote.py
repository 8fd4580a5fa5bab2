import random

import pytest
from blake3 import blake3

from stepwell.filesystems.bucket_client import PART_BYTES
from stepwell.filesystems.patterns import Pattern
from stepwell.filesystems.remote import Remote
from stepwell.filesystems.transfers import ChangedError
from stepwell.model.errors import StorageError
from stepwell.model.urls import last_part

ODD_NAMES = [
    "a b.csv", "a+b.csv", "it's \"x\".csv", "x[1].csv", "$(id).csv", "50%.csv", "a%20b.csv",
    "a%2Fb", "#1.csv", "why?.csv", "-rf", "данные.csv", "数据😀.csv", "a&b=<c>;.csv", "{x}~^|`",
    "a@b:c,d", "star*",
]  # fmt: skip


def test_odd_names_stay_literal(bucket, tmp_path):
    remote = Remote()
    for name in ODD_NAMES:
        bucket.put(f"d %41+#/{name}", name)
    files = remote.list(Pattern(f"{bucket.url}/*/*"))
    assert [last_part(file.url) for file in files] == sorted(ODD_NAMES)
    assert remote.stat_many([file.url for file in files]) == files
    for file in files:
        content = last_part(file.url).encode()
        assert file.version
        assert remote.list(Pattern(file.url)) == [file]
        assert remote.download(file, tmp_path / "got") == blake3(content).hexdigest()
        assert (tmp_path / "got").read_bytes() == content


def test_what_is_absent(bucket):
    bucket.put("d/x")
    urls = [f"{bucket.url}/{key}" for key in ("absent", "d", "d/", "")]
    assert Remote().stat_many(urls) == [None] * 4


def test_an_empty_file(bucket, tmp_path):
    bucket.put("empty", b"")
    remote = Remote()
    digest = remote.download(remote.stat(f"{bucket.url}/empty"), tmp_path / "got")
    assert (digest, (tmp_path / "got").read_bytes()) == (blake3().hexdigest(), b"")


@pytest.mark.parametrize("change", ["put", "delete"])
def test_only_the_version_asked_for_is_downloaded(bucket, tmp_path, change):
    remote = Remote()
    bucket.put("k", b"1")
    file = remote.stat(f"{bucket.url}/k")
    getattr(bucket, change)("k")
    assert remote.stat(file.url) != file
    with pytest.raises(ChangedError):
        remote.download(file, tmp_path / "got")
    assert list(tmp_path.iterdir()) == []


def test_a_cut_download_goes_on_where_it_broke(bucket, tmp_path):
    remote, content = Remote(), random.Random(0).randbytes(8 << 20)
    bucket.put("k", content)
    file = remote.stat(f"{bucket.url}/k")
    bucket.proxy.fail_every(100, "cut")
    assert remote.download(file, tmp_path / "got") == blake3(content).hexdigest()
    assert (tmp_path / "got").read_bytes() == content
    assert bucket.proxy.requests[-1].size < 6 << 20


def test_two_versions_are_never_joined(bucket, tmp_path):
    remote = Remote()
    bucket.put("k", b"a" * (8 << 20))
    file = remote.stat(f"{bucket.url}/k")
    script = iter([lambda: "cut", lambda: bucket.put("k", b"b" * (8 << 20))])
    bucket.proxy.fault = lambda request: next(script)()
    with pytest.raises(ChangedError):
        remote.download(file, tmp_path / "got")
    assert list(tmp_path.iterdir()) == []


def test_a_target_that_cannot_be_written(bucket, tmp_path):
    remote = Remote()
    bucket.put("k")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Can't save"):
        remote.download(remote.stat(f"{bucket.url}/k"), tmp_path / "file/got")


def test_identity_tells_servers_apart_and_holds_no_secret(no_cloud, monkeypatch):
    def identity(url, **env):
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            return Remote().identity(url)

    identities = [
        identity("s3://b/k"),
        identity("s3://b/k?token=1"),
        identity("s3://b/k", AWS_ENDPOINT_URL="http://one:9000"),
        identity("s3://b/k", AWS_ENDPOINT_URL="http://two:9000"),
        identity("az://b/k", AZURE_STORAGE_ACCOUNT_NAME="one", AZURE_STORAGE_KEY="secret"),
        identity("az://b/k", AZURE_STORAGE_ACCOUNT_NAME="two"),
        identity("gs://b/k"),
        identity("https://me:secret@b/k?sig=secret"),
    ]
    assert len(set(identities)) == len(identities)
    assert "secret" not in "".join(identities)
    assert identity("s3://id:secret@b/k", AWS_REGION="eu-west-1") == identities[0]
    assert identity("abfss://b@two.dfs.core.windows.net/k") == identities[5]


def test_a_selection_asks_only_for_its_starts(bucket):
    for key in ("top/a1", "top/a/2.tmp", "top/ab", "top/b1", "top/c1", "a1"):
        bucket.put(key)
    found = Remote().select(f"{bucket.url}/top", ["b", "ab", "a"], lambda name: "." not in name)
    assert list(found) == ["a1", "ab", "b1"]
    assert found["b1"].url == f"{bucket.url}/top/b1"
    assert (len(bucket.proxy.requests), bucket.proxy.keys_returned) == (2, 4)


@pytest.mark.slow
def test_a_selection_refuses_a_name_that_leads_out(azure_bucket):
    azure_bucket.put("in/../../escape")
    with pytest.raises(StorageError, match="can't be a file's path"):
        Remote().select(azure_bucket.url, [""], bool)


def test_an_upload_gives_the_version_that_is_found_later(bucket, tmp_path):
    (source := tmp_path / "file").write_bytes(b"x" * (PART_BYTES + 1))
    uploaded = Remote().upload(source, f"{bucket.url}/out")
    assert uploaded.version
    assert Remote().stat(uploaded.url) == uploaded
