"""This runs a real image registry that wants a login, on the loopback address."""

import base64
import http.client
import json
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from engines.images import Image, digest
from engines.jobs import until
from engines.sandbox import ADMIN_PATH, running
from servers.processes import free_port

_USER, _PASSWORD = "builder", "pass:word"
_KIND = "application/vnd.oci.image"


class Registry:
    def __init__(self) -> None:
        self.host = f"127.0.0.1:{free_port()}"
        self._login = base64.b64encode(f"{_USER}:{_PASSWORD}".encode()).decode()
        self.docker_config = json.dumps({"auths": {self.host: {"auth": self._login}}})

    def push(self, image: Image, repository: str, tag: str) -> str:
        """Return the image's name with its digest."""

        def uploaded(kind: str, blob: bytes) -> dict:
            place = self._request("POST", f"/v2/{repository}/blobs/uploads/")
            self._request("PUT", f"{place}&digest={digest(blob)}", blob)
            return {"mediaType": f"{_KIND}.{kind}", "digest": digest(blob), "size": len(blob)}

        kind = f"{_KIND}.manifest.v1+json"
        config = uploaded("config.v1+json", image.config)
        layers = [uploaded("layer.v1.tar", layer) for layer in image.layers]
        manifest = {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers}
        body = json.dumps(manifest).encode()
        self._request("PUT", f"/v2/{repository}/manifests/{tag}", body, kind)
        return f"{self.host}/{repository}@{digest(body)}"

    def answers(self) -> bool:
        with suppress(OSError):
            self._request("GET", "/v2/")
            return True
        return False

    def _request(self, method, path, body=b"", kind="application/octet-stream") -> str:
        headers = {"Authorization": f"Basic {self._login}", "Content-Type": kind}
        with closing(http.client.HTTPConnection(self.host)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            content = response.read()
        assert response.status < 300, content
        return response.getheader("Location", "")


@contextmanager
def start(folder: Path) -> Iterator[Registry]:
    registry, users = Registry(), folder / "users"
    subprocess.run(["htpasswd", "-Bbc", users, _USER, _PASSWORD], check=True, capture_output=True)
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": registry.host, "relativeurls": True},
        "auth": {"htpasswd": {"realm": "tests", "path": str(users)}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", str(folder / "config.yml")]
    with running(command, {"PATH": ADMIN_PATH}, folder / "registry.log"):
        until(registry.answers)
        yield registry
