"""This stands in for what both Azure services use: tokens, a Key Vault, a registry and nodes.

It is written from the services' documentation. Jobs really run, but as processes of this
machine and not in their images, and they are killed without a warning, as none is promised.
"""

import base64
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from engines.base import Engine
from servers.processes import require_isolation
from servers.proxy import LoopbackServer, QuietHandler

from stepwell.filesystems import web

MANAGEMENT, ML = "https://management.azure.com", "https://ml.azure.com"
BATCH, VAULT = "https://batch.core.windows.net", "https://vault.azure.net"


def token(audience: str) -> str:
    claims = {"aud": audience, "tid": "tenant", "iss": "https://sts.windows.net/tenant/"}
    claims |= {"iat": 1, "nbf": 1, "exp": 2**32}
    parts = [{"alg": "none"}, claims, "unsigned"]
    return ".".join(
        base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") for p in parts
    )


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str = "", headers=()) -> None:
        self.status, self.code, self.message, self.headers = status, code, message or code, headers


class LostReply(Exception):
    """The service acts, and the connection breaks."""


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def route(method: str, pattern: str, audience: str = ""):
    """The method gets the call and the pattern's groups, and gives (status, body[, headers])."""

    def mark(function):
        function.route = method, re.compile(pattern, re.IGNORECASE), audience
        return function

    return mark


class Process:
    def __init__(self, command, env, folder: Path, out: str, err: str, seconds: float | None):
        (folder / "wd").mkdir(parents=True, exist_ok=True)
        self.started, self._deadline = now(), seconds and time.monotonic() + seconds
        with (folder / out).open("ab") as stdout, (folder / err).open("ab") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self._child = subprocess.Popen(
                command, cwd=folder / "wd", env=env, start_new_session=True, **streams
            )

    @property
    def code(self) -> int | None:
        return self._child.poll()

    @property
    def is_late(self) -> bool:
        return bool(self._deadline) and time.monotonic() > self._deadline

    def kill(self) -> None:
        """End it with all that it has started, as when a container ends."""
        doomed = [self._child.pid] if self.code is None else []
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    doomed += map(int, (thread / "children").read_text().split())
        for pid in doomed:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._child.wait()


def on_nodes(count: int, others: str, first: str) -> list[str]:
    """Give one command for a job on several nodes, each of which has its `$rank`."""
    loop = f"for rank in $(seq {count - 1}); do (mkdir -p $rank; cd $rank; {others}) & done"
    return ["bash", "-c", f"{loop}; rank=0; {first}"]


@dataclass
class CloudEngine(Engine):
    cloud: "Cloud | None" = None


class Cloud(LoopbackServer):
    """Subclasses add routes, `advance`, `running`, `active`, `preempt` and `leftovers`."""

    page_size = 2
    is_registry_private = False

    def __init__(self, folder: Path) -> None:
        require_isolation()
        super().__init__(_Handler)
        self.folder, self.lock = folder, threading.RLock()
        self.certificate = self.use_tls(folder)
        self.host = self.url.removeprefix("https://")
        self.image = f"{self.host}/train:7"
        self.tags = {"7": "first"}  # the content that each tag of the image stands for
        self.secrets: dict[str, str] = {}
        self.calls: list[Call] = []
        self.mistakes: list[str] = []  # the stand-in's own
        self._faults: list[tuple[str, str, Exception]] = []
        self._routes = [
            getattr(self, n) for n in dir(type(self)) if hasattr(getattr(type(self), n), "route")
        ]

    def __enter__(self):
        web._tls.cache_clear()  # it would go on trusting another server's certificate
        threading.Thread(target=self._keep_advancing, daemon=True).start()
        return super().__enter__()

    def __exit__(self, *_) -> None:
        super().__exit__()
        with self.lock:
            for process in self.running():
                process.kill()
        assert not self.mistakes, self.mistakes[0]

    def engine(self, target: dict, env: dict, submitted, unschedulable: dict) -> CloudEngine:
        return CloudEngine(
            name=target["backend"],
            target=target | {"image": self.image, "key_vault": self.url},
            env=self.driver_env | env,
            submitted=submitted,
            active=self.active,
            preempt=self.preempt,
            leftovers=self.leftovers,
            warns=False,
            can={
                "timeout": {"time": "1s"},
                "image": {"image": f"{self.host}/train@sha256:{'0' * 64}"},
                "unschedulable": unschedulable,
            },
            cloud=self,
        )

    @property
    def driver_env(self) -> dict[str, str]:
        return {
            "AZURE_MANAGEMENT_TOKEN": token(MANAGEMENT),
            "AZURE_ML_TOKEN": token(ML),
            "AZURE_BATCH_TOKEN": token(BATCH),
            "AZURE_KEY_VAULT_TOKEN": token(VAULT),
            # Should a token ever be missed, no metadata address is asked.
            "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
            "REQUESTS_CA_BUNDLE": self.certificate,
            "SSL_CERT_FILE": self.certificate,
        }

    def node_env(self) -> dict[str, str]:
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        places = {"PATH": path, "HOME": str(self.folder), "TMPDIR": str(self.folder)}
        return places | {"SSL_CERT_FILE": self.certificate, "LANG": "C.UTF-8"}

    def digest(self, tag: str = "7") -> str:
        return f"sha256:{hashlib.sha256(self.tags[tag].encode()).hexdigest()}"

    def can_pull(self, image: str) -> bool:
        return image in (f"{self.host}/train@{self.digest(tag)}" for tag in self.tags)

    def restart_unseen(self) -> None:
        """Pre-empt every job and start it again, with no trace for a poll to find."""
        with self.lock:
            self.preempt(is_seen=False)
            self.advance()

    def fail(self, method: str, pattern: str, *faults: Exception) -> None:
        """The next calls that match meet these, one each."""
        self._faults += [(method, pattern, fault) for fault in faults]

    def count(self, method: str, pattern: str = "") -> int:
        return sum(c.method == method and bool(re.search(pattern, c.path)) for c in self.calls)

    def page(self, call: Call, items: list, link: str):
        start = int(call.query.get("$skiptoken", 0))
        end = start + self.page_size
        more = f"{self.url}{call.path}?{urlencode(call.query | {'$skiptoken': end})}"
        return 200, {"value": items[start:end]} | ({link: more} if end < len(items) else {})

    def serve(self, call: Call):
        with self.lock:
            self.calls.append(call)
            matching = (
                f for f in self._faults if f[0] == call.method and re.search(f[1], call.path)
            )
            if fault := next(matching, None):
                self._faults.remove(fault)
                if isinstance(fault[2], Refusal):
                    raise fault[2]
            for action in self._routes:
                method, pattern, audience = action.route
                if method == call.method and (found := pattern.fullmatch(call.path)):
                    if audience:
                        self.authorize(call, audience)
                    answer = action(call, *found.groups())
                    if fault:
                        raise fault[2]
                    return answer
        raise NotImplementedError(f"{call.method} {call.path}")

    def authorize(self, call: Call, audience: str) -> None:
        if call.headers.get("Authorization") != f"Bearer {token(audience)}":
            raise Refusal(401, "InvalidAuthenticationToken", "The audience is wrong.")

    def error_body(self, call: Call, refusal: Refusal) -> dict:
        return {"error": {"code": refusal.code, "message": refusal.message}}

    @route("GET", "/node/(with|without)-identity(?:/metadata/identity/oauth2/token)?")
    def node_token(self, call, has):
        if has == "without" or not (call.headers["Metadata"] or call.headers["secret"]):
            raise Refusal(400, "invalid_request", "Identity not found")
        life = {"expires_in": 3600, "expires_on": int(time.time()) + 3600}
        return 200, {"access_token": token(call.query["resource"].rstrip("/")), **life}

    @route("PUT", "/secrets/([a-z0-9-]{1,127})", VAULT)
    def set_secret(self, call, name):
        if len(call.json["value"].encode()) > 25_600:
            raise Refusal(400, "BadParameter", "Secret is too large.")
        self.secrets[name] = call.json["value"]
        return 200, call.json

    @route("GET", "/secrets/([^/]+)", VAULT)
    def get_secret(self, call, name):
        if name not in self.secrets:
            raise Refusal(404, "SecretNotFound")
        return 200, {"value": self.secrets[name]}

    @route("DELETE", "/secrets/([^/]+)", VAULT)
    def delete_secret(self, call, name):
        self.get_secret(call, name)
        del self.secrets[name]
        return 200, {}

    @route("HEAD", "/v2/train/manifests/([^/]+)")
    def manifest(self, call, tag):
        if self.is_registry_private and call.headers["Authorization"] != "Bearer may-pull":
            challenge = f'Bearer realm="{self.url}/oauth2/token",service="{self.host}"'
            raise Refusal(401, "UNAUTHORIZED", headers={"WWW-Authenticate": challenge})
        if tag not in self.tags:
            raise Refusal(404, "MANIFEST_UNKNOWN")
        return 200, b"", {"Docker-Content-Digest": self.digest(tag)}

    @route("POST", "/oauth2/(exchange|token)")
    def registry_token(self, call, step):
        form = dict(parse_qsl(call.body.decode()))
        if step == "exchange" and form["access_token"] == token(MANAGEMENT):
            return 200, {"refresh_token": "for-the-registry"}
        if form.get("refresh_token") == "for-the-registry":
            return 200, {"access_token": "may-pull"}
        raise Refusal(401, "UNAUTHORIZED")

    @route("GET", "/oauth2/token")
    def anonymous_registry_token(self, call):
        raise Refusal(401, "UNAUTHORIZED")

    def _keep_advancing(self) -> None:
        while not self.closing.wait(0.05):
            with self.lock, self.owning_mistakes():
                if not self.closing.is_set():
                    self.advance()

    @contextmanager
    def owning_mistakes(self):
        try:
            yield
        except Exception:
            self.mistakes.append(traceback.format_exc())


class _Handler(QuietHandler):
    def do_GET(self) -> None:
        url, cloud = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        call = Call(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
        status, content, headers = 400, b"", []
        with cloud.owning_mistakes():
            try:
                status, content, *headers = cloud.serve(call)
            except Refusal as refusal:
                status, content = refusal.status, cloud.error_body(call, refusal)
                headers = [refusal.headers]
            except LostReply:
                self.close_connection = True
                self.connection.shutdown(socket.SHUT_RDWR)
                return
        kind = {} if isinstance(content, bytes) else {"content-type": "application/json"}
        content = json.dumps(content).encode() if kind else content
        self.answer(status, kind | dict(*headers), content)

    do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = do_GET


def busy(status: int = 429, seconds: float = 0.01) -> Refusal:
    return Refusal(status, "ServerBusy", headers={"Retry-After": seconds})
