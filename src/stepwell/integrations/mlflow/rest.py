"""A tracking server, through its REST API."""

import math
import os
from typing import Any

import requests

from stepwell.integrations.mlflow.tracking import Experiment, Held, Point, RefusedError
from stepwell.model.errors import StepwellError

_NOT_MLFLOW = "See that tracking_uri is the address of a tracking server."
_LOG_IN = "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."


class _Absent(StepwellError):
    pass


def _pairs(entries: dict[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in entries.items()]


def _number(value: float) -> float | str:
    """As protobuf spells in JSON what JSON lacks."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _held(run: dict[str, Any]) -> Held:
    params, tags, metrics = (
        {each["key"]: each.get("value", "") for each in run.get("data", {}).get(kind, ())}
        for kind in ("params", "tags", "metrics")
    )
    numbers = {key: float(value or 0) for key, value in metrics.items()}
    return Held(run["info"]["run_id"], run["info"]["status"], params, tags, numbers)


def _translated(error: BaseException) -> Exception:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return error
    return StepwellError(f"it can't be reached ({getattr(error, 'strerror', None) or error})")


class RestTracking:
    def __init__(self, uri: str, timeout: int) -> None:
        self._base = f"{uri.rstrip('/')}/api/2.0/mlflow"
        self._timeout = timeout
        self._session = requests.Session()
        user, password, token = (
            os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("USERNAME", "PASSWORD", "TOKEN")
        )
        if user and password:
            self._session.auth = user.encode(), password.encode()
        elif token:
            self._session.headers["Authorization"] = f"Bearer {token.strip()}"

    def find_experiment(self, name: str) -> Experiment | None:
        try:
            found = self._call("GET", "experiments/get-by-name", params={"experiment_name": name})
        except _Absent:
            return None
        experiment = found["experiment"]
        return Experiment(experiment["experiment_id"], experiment["lifecycle_stage"] == "deleted")

    def create_experiment(self, name: str) -> str:
        return str(self._post("experiments/create", name=name)["experiment_id"])

    def find_runs(self, experiment: str, tag: str, value: str) -> list[Held]:
        query = {"experiment_ids": [experiment], "filter": f"tags.`{tag}` = '{value}'"}
        found: list[Held] = []
        while True:
            page = self._post("runs/search", **query, max_results=1000)
            found += map(_held, page.get("runs", ()))
            if not page.get("next_page_token"):
                return found
            query["page_token"] = page["next_page_token"]

    def create_run(self, experiment: str, name: str, started: int, tags: dict[str, str]) -> str:
        fields = {"experiment_id": experiment, "run_name": name, "start_time": started}
        return str(self._post("runs/create", **fields, tags=_pairs(tags))["run"]["info"]["run_id"])

    def log(
        self, run: str, points: list[Point], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        metrics = [point._asdict() | {"value": _number(point.value)} for point in points]
        self._post(
            "runs/log-batch", run_id=run, metrics=metrics, params=_pairs(params), tags=_pairs(tags)
        )

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        self._post("runs/update", run_id=run, status=status, end_time=ended)

    def delete_tag(self, run: str, key: str) -> None:
        self._post("runs/delete-tag", run_id=run, key=key)

    def delete_run(self, run: str) -> None:
        self._post("runs/delete", run_id=run)

    def _post(self, path: str, **fields: object) -> dict[str, Any]:
        return self._call("POST", path, json={k: v for k, v in fields.items() if v is not None})

    def _call(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        url = f"{self._base}/{path}"
        try:
            response = self._session.request(method, url, timeout=self._timeout, **request)
        except requests.RequestException as error:
            raise _translated(error) from None
        try:
            answer = dict(response.json())
        except (ValueError, TypeError):
            answer = None
        if response.ok and answer is not None:
            return answer
        said = (answer or {}).get("message") or response.text
        is_page = said.lstrip().startswith("<")
        detail = "with a web page" if is_page else " ".join(said.split())[:300].rstrip(".")
        message = f"it answered {response.status_code} {detail}".strip()
        if (answer or {}).get("error_code") == "RESOURCE_DOES_NOT_EXIST":
            raise _Absent(message)
        if path == "runs/log-batch" and response.status_code in (400, 403, 413):
            raise RefusedError(message)
        hints = {200: _NOT_MLFLOW, 404: _NOT_MLFLOW, 401: _LOG_IN}
        raise StepwellError(message, hints.get(response.status_code, ""))
