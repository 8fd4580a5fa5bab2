"""This starts MinIO and Azurite, and talks to them without the code under test."""

import base64
import hashlib
import hmac
import http.client
import json
import os
import re
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

BINARIES = Path(__file__).parents[2] / ".servers" / "bin"


def require_isolation() -> None:
    routes = Path("/proc/net/route")
    if not routes.exists() or len(routes.read_text().splitlines()) > 1:
        raise RuntimeError("There may be a route out. Run this under tests/servers/isolated.sh.")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server(ABC):
    """A server runs for the length of a `with` block, and keeps its data in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = free_port()

    def __enter__(self):
        require_isolation()
        command, env = self.command()
        if not os.access(command[0], os.X_OK):
            raise RuntimeError(f"{command[0]} is missing. Run tests/servers/install.sh.")
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **env},
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 120
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"{command[0]} didn't start:\n{log.read_text()}")
            time.sleep(0.1)
        return self

    def __exit__(self, *_) -> None:
        self.process.terminate()
        self.process.wait()

    def is_ready(self) -> bool:
        try:
            self.request("GET", "", query={"comp": "list"})
        except (OSError, RuntimeError):
            return False
        return True

    def request(self, method: str, path: str, body=b"", query=None, headers=None) -> bytes:
        target, headers = self.signed(method, "/" + quote(path), query or {}, headers or {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.status} {content!r}")
        return content

    @abstractmethod
    def command(self) -> tuple[list[str], dict[str, str]]: ...

    @abstractmethod
    def signed(self, method: str, path: str, query: dict, headers: dict) -> tuple[str, dict]: ...


class ObjectStore(Server):
    scheme: str

    @abstractmethod
    def client_env(self, url: str) -> dict[str, str]:
        """Give the variables that lead a client to this server, or to its proxy at `url`."""

    @abstractmethod
    def make_bucket(self, name: str) -> None: ...

    @abstractmethod
    def keys(self, bucket: str) -> list[str]: ...


class Minio(ObjectStore):
    scheme = "s3"
    key_id, secret = "testkey", "testsecret123"

    def __init__(self, folder: Path, region: str = "") -> None:
        super().__init__(folder)
        self.region = region

    def command(self):
        arguments = ["server", "data", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "."]
        return [str(BINARIES / "minio"), *arguments], {
            "MINIO_ROOT_USER": self.key_id,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_SITE_REGION": self.region,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def signed(self, method, path, query, headers):
        # Signature version 2, which MinIO still accepts.
        date = datetime.now(UTC).strftime("%a, %d %b %Y %H:%M:%S GMT")
        text = f"{method}\n\n\n{date}\n{path}" + ("?policy" if "policy" in query else "")
        signature = _mac(self.secret.encode(), text, hashlib.sha1)
        signing = {"Date": date, "Authorization": f"AWS {self.key_id}:{signature}"}
        return f"{path}?{urlencode(query)}", headers | signing

    def client_env(self, url):
        return {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
        }

    def make_bucket(self, name):
        self.request("PUT", name)

    def make_public(self, bucket: str) -> None:
        statement = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self.request("PUT", bucket, policy.encode(), {"policy": ""})

    def temporary_keys(self) -> tuple[str, ...]:
        """Give a key id, its secret and a session token."""
        login = ["--aws-sigv4", "aws:amz:us-east-1:sts", "--user", f"{self.key_id}:{self.secret}"]
        form = ["--data", "Action=AssumeRole&Version=2011-06-15"]
        answer = subprocess.check_output(["curl", "-sSf", *login, *form, f"127.0.0.1:{self.port}/"])
        names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
        return tuple(ElementTree.fromstring(answer).findtext(f".//{{*}}{name}") for name in names)

    def keys(self, bucket):
        keys: list[str] = []
        while True:
            query = {"marker": keys[-1]} if keys else {}
            page = ElementTree.fromstring(self.request("GET", bucket, query=query))
            keys += [key.text for key in page.findall("{*}Contents/{*}Key")]
            if page.findtext("{*}IsTruncated") != "true":
                return keys


class Azurite(ObjectStore):
    scheme = "az"
    account, secret = "testaccount", base64.b64encode(b"local-test-key").decode()

    @classmethod
    def for_development(cls, folder: Path) -> "Azurite":
        """Make a server with the account and key that are built into Azurite."""
        constants = (
            BINARIES.parent / "azurite/node_modules/azurite/dist/src/blob/utils/constants.js"
        )
        server = cls(folder)
        server.account = "devstoreaccount1"
        server.secret = re.search(r'"([\w/+]{86}==)"', constants.read_text())[1]
        return server

    def command(self):
        arguments = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--location", "."]
        switches = ["--disableTelemetry", "--silent", "--skipApiVersionCheck"]
        accounts = {"AZURITE_ACCOUNTS": f"{self.account}:{self.secret}"}
        return [str(BINARIES / "azurite-blob"), *arguments, *switches], accounts

    def sas(self) -> str:
        """Make a shared access signature for the whole account."""
        fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": "2099-01-01", "sv": "2019-12-12"}
        text = "{account}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(
            account=self.account, **fields
        )
        signature = _mac(base64.b64decode(self.secret), text, hashlib.sha256)
        return urlencode({**fields, "sig": signature})

    def signed(self, method, path, query, headers):
        target = f"/{self.account}{path}?{urlencode(query, quote_via=quote)}&{self.sas()}"
        return target, {"x-ms-blob-type": "BlockBlob", **headers}

    def client_env(self, url):
        return {
            "AZURE_STORAGE_CONNECTION_STRING": (
                f"DefaultEndpointsProtocol=http;AccountName={self.account};"
                f"AccountKey={self.secret};BlobEndpoint={url}/{self.account};"
            )
        }

    def make_bucket(self, name):
        self.request("PUT", name, query={"restype": "container"})

    def keys(self, bucket):
        keys: list[str] = []
        query = {"restype": "container", "comp": "list"}
        while True:
            page = ElementTree.fromstring(self.request("GET", bucket, query=query))
            keys += [name.text for name in page.findall("Blobs/Blob/Name")]
            if not page.findtext("NextMarker"):
                return keys
            query["marker"] = page.findtext("NextMarker")


SERVERS = {"minio": Minio, "azurite": Azurite}


def _mac(key: bytes, text: str, algorithm) -> str:
    return base64.b64encode(hmac.digest(key, text.encode(), algorithm)).decode()
