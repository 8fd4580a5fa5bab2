import base64
import json
import subprocess
from pathlib import Path

import pytest
from servers.processes import require_isolation
from servers.proxy import LoopbackServer, QuietHandler

from stepwell.filesystems.bucket import BucketVolume


class Echo(QuietHandler):
    """Every object holds the Authorization header that asked for it."""

    def do_GET(self):
        headers = {"etag": '"1"', "last-modified": self.date_time_string(0)}
        self.answer(200, headers, self.headers["Authorization"].encode())


@pytest.mark.slow
@pytest.mark.parametrize("named_by_variable", [True, False])
def test_a_service_account_signs_requests(no_cloud, monkeypatch, tmp_path, named_by_variable):
    require_isolation()
    file = Path(no_cloud["CLOUDSDK_CONFIG"], "application_default_credentials.json")
    if named_by_variable:
        file = tmp_path / "key.json"
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    key = subprocess.check_output(["openssl", "genrsa", "2048"], text=True)
    account = {"private_key": key, "private_key_id": "1", "client_email": "robot@example.org"}
    file.write_text(json.dumps({"type": "service_account", **account}))
    with LoopbackServer(Echo) as server:
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        token = BucketVolume("gs://b").get("k")
    claims = json.loads(base64.urlsafe_b64decode(token.split(b".")[1] + b"=="))
    assert claims["iss"] == "robot@example.org"
