import json
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from servers.processes import Minio, require_isolation
from servers.proxy import LoopbackServer, Proxy, QuietHandler

from stepwell.filesystems.bucket import BucketVolume
from stepwell.filesystems.clouds.s3 import AwsProfile
from stepwell.filesystems.patterns import Pattern
from stepwell.filesystems.remote import Remote
from stepwell.model.errors import StorageError

pytestmark = pytest.mark.slow

KEYS = f"aws_access_key_id = {Minio.key_id}\naws_secret_access_key = {Minio.secret}\n"


@pytest.fixture
def bare(s3_bucket, monkeypatch):
    """Give a bucket whose endpoint is set, but not its keys."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return s3_bucket


def write_profile(bucket, monkeypatch, text, file="AWS_CONFIG_FILE", encoding="utf-8"):
    Path(bucket.env[file]).write_text(text, encoding=encoding, newline="\r\n")
    monkeypatch.setenv("AWS_PROFILE", "team")


def assert_works(url):
    BucketVolume(url).put("d/part-1", b"v")
    remote = Remote()
    [file] = remote.list(Pattern(f"{url}/d/part*"))
    assert remote.stat(file.url) == file


@pytest.mark.parametrize(
    "endpoint",
    ["endpoint_url = {}", "services = mine\n[services mine]\ns3 =\n  endpoint_url = {}"],
)
def test_a_profile(bare, monkeypatch, endpoint):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config = f"[profile team]\n{endpoint.format(bare.proxy.url)}\n"
    write_profile(bare, monkeypatch, config, encoding="utf-8-sig")
    keys = f"[default]\n[team]\n{KEYS}"
    write_profile(bare, monkeypatch, keys, "AWS_SHARED_CREDENTIALS_FILE", "utf-8-sig")
    monkeypatch.setitem(sys.modules, "botocore.session", None)  # Plain keys must not import it.
    assert_works(bare.url)


def test_the_endpoint_for_s3_beats_the_general_one(s3_bucket, nowhere, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{s3_bucket.proxy.url}/\r")
    assert_works(s3_bucket.url)


def test_a_private_certificate_authority(s3_bucket, monkeypatch, tmp_path):
    proxy = Proxy(s3_bucket.server.port)
    certificate = proxy.use_tls(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    with proxy:
        with pytest.raises(StorageError, match="certificate isn't trusted"):
            assert_works(s3_bucket.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
        assert_works(s3_bucket.url)


def test_keys_in_the_url(bare):
    assert_works(f"s3://{Minio.key_id}:{Minio.secret}@{bare.name}")


def test_a_session_token(s3_bucket, monkeypatch):
    key_id, secret, token = s3_bucket.server.temporary_keys()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(StorageError, match="refused the credentials"):
        assert_works(s3_bucket.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    assert_works(s3_bucket.url)


def test_a_credential_process(bare, monkeypatch):
    require_isolation()
    keys = {"Version": 1, "AccessKeyId": Minio.key_id, "SecretAccessKey": Minio.secret}
    answer = shlex.quote(json.dumps({**keys, "Expiration": "2099-01-01T00:00:00Z"}))
    write_profile(bare, monkeypatch, f"[profile team]\ncredential_process = echo {answer}\n")
    assert_works(bare.url)
    write_profile(bare, monkeypatch, "[profile team]\ncredential_process = echo secret\n")
    with pytest.raises(StorageError, match="gave no credentials") as caught:
        assert_works(bare.url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("expiry", [None, datetime(2099, 1, 1, tzinfo=UTC)])
def test_a_credential_process_in_a_file_from_windows_says_when_it_is_due(bare, monkeypatch, expiry):
    require_isolation()
    keys = {"AccessKeyId": Minio.key_id, "SecretAccessKey": Minio.secret}
    answer = shlex.quote(json.dumps(keys | ({"Expiration": expiry.isoformat()} if expiry else {})))
    config = f"[profile team]\ncredential_process = echo {answer}\n"
    write_profile(bare, monkeypatch, config, encoding="utf-8-sig")
    assert_works(bare.url)
    assert AwsProfile().login()()["expires_at"] == expiry


def test_what_the_process_behind_a_role_prints_is_not_shown(bare, monkeypatch):
    require_isolation()
    role = "role_arn = arn:aws:iam::123456789012:role/team\nsource_profile = own"
    own = "credential_process = sh -c 'echo hush >&2; exit 1'"
    write_profile(bare, monkeypatch, f"[profile team]\n{role}\n[profile own]\n{own}")
    with pytest.raises(StorageError, match="custom-process") as caught:
        assert_works(bare.url)
    assert "hush" not in str(caught.value)


def test_a_role_is_assumed(bare, monkeypatch):
    require_isolation()
    role = "role_arn = arn:aws:iam::123456789012:role/team\nsource_profile = own"
    write_profile(bare, monkeypatch, f"[profile team]\n{role}\n[profile own]\n{KEYS}")
    assert_works(bare.url)
    assert bare.proxy.requests[0].method == "POST"


def test_single_sign_on_that_has_not_happened_names_its_command(bare, monkeypatch, tmp_path):
    require_isolation()
    monkeypatch.setenv("HOME", str(tmp_path))
    account = "sso_session = company\nsso_account_id = 1\nsso_role_name = reader"
    session = f"sso_start_url = {bare.proxy.url}\nsso_region = us-east-1"
    write_profile(bare, monkeypatch, f"[profile team]\n{account}\n[sso-session company]\n{session}")
    with pytest.raises(StorageError, match=r"(?s)SSO Token.*aws sso login"):
        assert_works(bare.url)


def test_an_instance_role(bare, monkeypatch):
    key_id, secret, token = bare.server.temporary_keys()
    keys = {"AccessKeyId": key_id, "SecretAccessKey": secret, "Token": token}

    class Metadata(QuietHandler):
        def do_GET(self):
            answer = json.dumps({**keys, "Expiration": "2099-01-01T00:00:00Z"})
            self.answer(200, body=answer.encode() if self.path.endswith("role") else b"role")

        do_PUT = do_GET

    with LoopbackServer(Metadata) as metadata:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
        assert_works(bare.url)


def test_the_region_is_found(bare, monkeypatch, tmp_path):
    with Minio(tmp_path, region="eu-north-1") as server:
        server.make_bucket("north")
        for name, value in server.client_env(f"http://127.0.0.1:{server.port}").items():
            monkeypatch.setenv(name, value)
        with pytest.raises(StorageError, match="AWS_REGION=eu-north-1"):
            assert_works("s3://north")
        monkeypatch.delenv("AWS_REGION")
        assert_works("s3://north")


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_public_bucket(bare, monkeypatch, tmp_path, scheme):
    """GCS's requests for reading are close enough to S3's for MinIO to answer them."""
    bare.server.make_public(bare.name)
    for key in ("d/other", "d/part-1"):
        bare.put(key, key)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bare.proxy.url)
    remote = Remote()
    [file] = remote.list(Pattern(f"{scheme}://{bare.name}/*/part*"))
    remote.download(file, tmp_path / "got")
    assert (tmp_path / "got").read_text() == "d/part-1"
