"""Requests to the API server, with the official client's logins and connections.

The client's models are left out: plain JSON is quicker, and the same in each of its releases.
"""

import json
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from stepwell.backends.kubernetes.shapes import Json
from stepwell.backends.kubernetes.target import KubernetesTarget
from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.names import suggest

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PASSING_STATUSES = (429, 500, 502, 503, 504)
_PAUSES = (0.2, 1, 3)
_HINTS = {
    401: "Log in to the cluster again; `kubectl get jobs` must work.",
    403: "See what the namespace allows: `kubectl auth can-i --list`, its quota and its policies.",
    404: "Check the target's `namespace`.",
}


class RefusedError(StepwellError):
    """The API server answered, and said no."""

    status = 0


class Cluster:
    def __init__(self, target: KubernetesTarget, root: Path) -> None:
        from kubernetes.client import Configuration, rest

        self._settings: Any = Configuration()
        namespace = _log_in(target, root, self._settings)
        self.namespace = target.namespace or namespace or "default"
        self._pool = rest.RESTClientObject(self._settings).pool_manager

    def create(self, kind: str, manifest: Json) -> Json:
        try:
            # Without this, a mistyped field of a patch would be dropped in silence.
            return self._request("POST", self._path(kind), manifest, fieldValidation="Strict")
        except RefusedError as error:
            # Names are unique, so it was made by an attempt whose answer got lost.
            if error.status == 409 and (made := self.get(kind, manifest["metadata"]["name"])):
                return made
            raise

    def get(self, kind: str, name: str) -> Json | None:
        return self._if_there("GET", self._path(kind, name))

    def all(self, kind: str, **query: str) -> list[Json]:
        items: list[Json] | None = self._request("GET", self._path(kind), None, **query)["items"]
        return items or []

    def patch(self, kind: str, name: str, changes: Json) -> Json | None:
        return self._if_there("PATCH", self._path(kind, name), changes)

    def delete(self, kind: str, name: str) -> None:
        self._if_there("DELETE", self._path(kind, name), {"propagationPolicy": "Background"})

    def close(self) -> None:
        self._pool.clear()

    def _path(self, kind: str, name: str = "") -> str:
        group = "apis/batch/v1" if kind == "jobs" else "api/v1"
        scope = "" if kind == "nodes" else f"/namespaces/{self.namespace}"
        return f"/{group}{scope}/{kind}/{name}".rstrip("/")

    def _if_there(self, method: str, path: str, body: Json | None = None) -> Json | None:
        try:
            return self._request(method, path, body)
        except RefusedError as error:
            if error.status != 404:
                raise
            return None

    def _request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        for pause in (*_PAUSES, None):
            status, text = self._send(method, f"{path}?{urlencode(query)}", body)
            if pause is None or (status and status not in _PASSING_STATUSES):
                break
            time.sleep(pause)
        try:
            answer: Json = dict(json.loads(text))
        except (ValueError, TypeError):
            answer = {}
        if answer and 200 <= status < 300:
            return answer
        if not answer:
            reason = f"HTTP {status}, and not as Kubernetes would" if status else text
            raise StepwellError(
                f"the cluster at {self._settings.host} doesn't answer: {reason}",
                "Check the target's `context`; `kubectl get jobs` must work with it.",
            )
        refusal = RefusedError(
            f"the cluster refused: {answer.get('message', status)}",
            _HINTS.get(status, "Correct the target's keys, or its `patch`."),
        )
        refusal.status = status
        raise refusal

    def _send(self, method: str, path: str, body: Json | None) -> tuple[int, str]:
        """The status is 0 if there was no answer."""
        import urllib3

        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": kind, "User-Agent": "stepwell"}
        try:
            # This also renews a token that is about to expire.
            for login in self._settings.auth_settings().values():
                headers[login["key"]] = login["value"]
        except Exception as error:
            raise StepwellError(f"the cluster's login failed: {error}", _HINTS[401]) from None
        try:
            response = self._pool.request(
                method,
                self._settings.host + path,
                body=None if body is None else json.dumps(body, default=str),
                headers=headers,
                timeout=urllib3.Timeout(connect=5, read=30),
                retries=False,
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            return 0, str(error.__cause__ or error)
        return response.status, response.data.decode(errors="replace")


def _log_in(target: KubernetesTarget, root: Path, settings: Any) -> str | None:
    """Fills in the client's settings, and gives the login's own namespace."""
    from kubernetes import config

    named = target.kubeconfig and str(root / os.path.expanduser(target.kubeconfig))
    sought = named or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    files = [path for path in sought.split(os.pathsep) if os.path.isfile(path)]
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not (named or target.context)
    if not files and not in_pod:
        raise UsageError(
            f"there is no kubeconfig at {sought}",
            "Set KUBECONFIG or the target's `kubeconfig`, as you would for kubectl.",
        )
    try:
        if not files:
            config.load_incluster_config(settings)
            return _OWN_NAMESPACE.read_text().strip()
        name, context = _context(files, target.context)
        config.load_kube_config(os.pathsep.join(files), name, settings)
    except StepwellError:
        raise
    except Exception as error:
        # A parser's message quotes the file, which holds keys.
        reason = error if isinstance(error, config.ConfigException | OSError) else "it's malformed"
        source = sought if files else "the pod's service account"
        raise UsageError(f"can't log in with {source}: {reason}", _HINTS[401]) from None
    return context.get("namespace")


def _context(files: list[str], name: str | None) -> tuple[str, dict[str, str]]:
    """Of several files the first wins, as with kubectl. The client would take the last."""
    from ruamel.yaml import YAML

    parts = [YAML(typ="safe").load(Path(path)) or {} for path in files]
    name = name or next(filter(None, (part.get("current-context") for part in parts)), "")
    known = {c["name"]: c["context"] for part in parts[::-1] for c in part.get("contexts") or ()}
    if name not in known:
        lack = f"no context '{name}'" if name else "no current context, and the target names none"
        raise UsageError(f"the kubeconfig has {lack}", suggest(name, known, "contexts"))
    return name, known[name]
