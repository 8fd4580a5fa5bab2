"""Each way of getting a bucket wrong gives one line, from every kind of request."""

import base64

import pytest
from servers.processes import free_port, require_isolation

from stepwell.filesystems import transfers
from stepwell.filesystems.bucket import BucketVolume
from stepwell.filesystems.patterns import Pattern
from stepwell.filesystems.remote import Remote, RemoteFile
from stepwell.model.errors import StorageError

WRONG = base64.b64encode(b"wrong secret").decode()
AZURE = "AZURE_STORAGE_ENDPOINT"


def assert_all_fail(url, cause, folder):
    for request in (
        lambda: Remote().stat(f"{url}/k"),
        lambda: Remote().list(Pattern(f"{url}/k*")),
        lambda: Remote().download(RemoteFile(f"{url}/k", 1, "v"), folder / "k"),
        lambda: BucketVolume(url).get("k"),
        lambda: BucketVolume(url).sizes(["k", "l"]),
        lambda: BucketVolume(url).put("k", b""),
        lambda: BucketVolume(url).create("k", b""),
    ):
        with pytest.raises(StorageError, match=cause) as caught:
            request()
        assert caught.value.hint
        assert len(str(caught.value).splitlines()) == 2
        assert WRONG not in str(caught.value)


def test_a_missing_bucket(bucket, tmp_path):
    assert_all_fail(f"{bucket.url}x", f"there is no bucket '{bucket.name}x'", tmp_path)


def test_wrong_credentials_are_not_retried(bucket, tmp_path, monkeypatch):
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value.replace(bucket.server.secret, WRONG))
    assert_all_fail(bucket.url, "refused the credentials", tmp_path)
    assert len(bucket.proxy.requests) <= 8


def test_a_dead_endpoint(bucket, tmp_path, monkeypatch):
    for name, value in bucket.server.client_env(f"http://127.0.0.1:{free_port()}").items():
        monkeypatch.setenv(name, value)
    assert_all_fail(bucket.url, r"can't reach http://127.*\(Connection refused\)", tmp_path)


def test_a_silent_endpoint(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "FIRST_TIMEOUT", 0.002)
    bucket.proxy.fail_every(1, "stall")
    assert_all_fail(bucket.url, r"can't reach .*\(timed out\)", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "az", "gs"])
@pytest.mark.parametrize("metadata_disabled", ["true", "false"])
def test_no_credentials(azure_bucket, tmp_path, monkeypatch, scheme, metadata_disabled):
    require_isolation()
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", metadata_disabled)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    for name in ("AWS_ENDPOINT_URL", "AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"):
        monkeypatch.setenv(name, azure_bucket.proxy.url)
    assert_all_fail(f"{scheme}://bucket", "ound no credentials", tmp_path)
    assert azure_bucket.proxy.requests == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "env", "cause"),
    [
        ("s3://b", {"AWS_ENDPOINT_URL": "{host}"}, "isn't a plain URL"),
        ("s3://b", {"AWS_ENDPOINT_URL": f"http://me:{WRONG}@{{host}}"}, "isn't a plain URL"),
        ("s3://b", {"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"}, "isn't a plain URL"),
        ("s3://b", {"AWS_REGION": "eu west"}, "isn't a region"),
        ("s3://b", {"AWS_CA_BUNDLE": "/absent.pem"}, "/absent.pem"),
        ("s3://b", {"AWS_PROFILE": "typo"}, "no AWS profile 'typo'"),
        ("s3://b", {"AWS_ACCESS_KEY_ID": "id"}, "no secret key"),
        ("s3://b", {"AWS_ACCESS_KEY_ID": "i\nd", "AWS_SECRET_ACCESS_KEY": WRONG}, "line break"),
        ("az://b", {}, "which Azure storage account"),
        ("az://b", {"AZURE_STORAGE_CONNECTION_STRING": f"AccountKey={WRONG}"}, "names neither"),
        ("az://b@a", {"AZURE_STORAGE_KEY": f"{WRONG}!", AZURE: "http://{host}/a"}, "base64"),
        ("gs://b", {"GOOGLE_APPLICATION_CREDENTIALS": "/absent.json"}, "/absent.json"),
    ],
)
def test_settings_that_cannot_work(no_cloud, nowhere, tmp_path, monkeypatch, url, env, cause):
    require_isolation()
    for name, value in ({"AWS_ENDPOINT_URL": nowhere, "GOOGLE_BASE_URL": nowhere} | env).items():
        monkeypatch.setenv(name, value.format(host=nowhere.removeprefix("http://")))
    assert_all_fail(url, cause, tmp_path)
