"""Asking an image's registry which digest its tag stands for."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from urllib.parse import urlencode

from stepwell.backends.cloud_access import is_loopback
from stepwell.backends.images import DIGEST, DOCKER_HUB, Reference
from stepwell.backends.logins import TOKEN_USER, Login
from stepwell.filesystems.transfers import RequestError
from stepwell.filesystems.web import read_body, send
from stepwell.model.errors import StorageError

_SECONDS = 5
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def registry_digest(image: Reference, logins: Iterable[Login]) -> str | None:
    """None if the registry can't be reached from here, or won't tell with any of the logins."""
    host = "registry-1.docker.io" if image.registry == DOCKER_HUB else image.registry
    # As in Docker, only a registry on this machine may do without TLS.
    for scheme in ("https", "http") if is_loopback(host) else ("https",):
        try:
            return _Registry(f"{scheme}://{host}", image).digest(logins)
        except (RequestError, StorageError, ValueError):
            continue
    return None


class _Registry:
    def __init__(self, url: str, image: Reference) -> None:
        self._url = f"{url}/v2/{image.repository}/manifests/{image.tag}"
        self._scope = f"repository:{image.repository}:pull"
        folders = ("/etc/docker/certs.d", "/etc/containers/certs.d")
        files = (file for each in folders for file in Path(each, image.registry).glob("*.crt"))
        self._ca_file = str(next(files, ""))

    def digest(self, logins: Iterable[Login]) -> str | None:
        try:
            return self._ask({})
        except RequestError as fault:
            if fault.status != 401:
                raise
            challenge = fault.headers.get("www-authenticate", "")
        for login in chain(logins, [None]):
            try:
                return self._ask(self._answer(challenge, login))
            except RequestError as fault:
                if fault.status not in (400, 401, 403):
                    raise
        return None

    def _ask(self, authorization: dict[str, str]) -> str:
        headers = {"Accept": ", ".join(_MANIFESTS), **authorization}
        # Docker Hub doesn't count a HEAD as a pull.
        with send(self._url, _SECONDS, headers, method="HEAD", ca_file=self._ca_file) as head:
            digest = head.headers.get("Docker-Content-Digest", "")
        if re.fullmatch(DIGEST, digest):
            return digest
        manifest = read_body(send(self._url, _SECONDS, headers, ca_file=self._ca_file))
        if b'"schemaVersion"' not in manifest:
            raise RequestError("its answer isn't a manifest")
        return f"sha256:{hashlib.sha256(manifest).hexdigest()}"

    def _answer(self, challenge: str, login: Login | None) -> dict[str, str]:
        pair = base64.b64encode(":".join(login or ()).encode()).decode()
        headers = {"Authorization": f"Basic {pair}"} if login else {}
        if not challenge.lower().startswith("bearer"):
            return headers
        offered = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        url, body = offered.get("realm", ""), None
        if not url.startswith(("https://", self._url.partition("/")[0])):
            raise RequestError("its login server has no TLS")
        fields = {"service": offered.get("service", ""), "scope": self._scope}
        if login and login.user == TOKEN_USER:
            grant = {"grant_type": "refresh_token", "client_id": "stepwell"}
            body = urlencode(fields | grant | {"refresh_token": login.password}).encode()
            headers = {}
        else:
            url += ("&" if "?" in url else "?") + urlencode(fields)
        method = "POST" if body else "GET"
        sent = send(url, _SECONDS, headers, method=method, body=body, ca_file=self._ca_file)
        tokens = dict(json.loads(read_body(sent)))
        return {"Authorization": f"Bearer {tokens.get('token') or tokens.get('access_token')}"}
