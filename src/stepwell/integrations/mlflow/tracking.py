"""What the mirror asks of MLflow, and which of two clients does it."""

import os
from typing import NamedTuple, Protocol

from stepwell.model.errors import StepwellError
from stepwell.model.plugins import require_extra
from stepwell.model.urls import scheme_of

_LOGIN_VARIABLES = {f"MLFLOW_TRACKING_{end}" for end in ("URI", "USERNAME", "PASSWORD", "TOKEN")}


class RefusedError(StepwellError):
    """MLflow, or a gateway before it, works and won't take this batch."""


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


class Experiment(NamedTuple):
    id: str
    is_deleted: bool


class Held(NamedTuple):
    """A run as MLflow has it."""

    id: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]  # the latest of each


class Tracking(Protocol):
    """No call is repeated after a fault, as it may have been carried out."""

    def find_experiment(self, name: str) -> Experiment | None: ...

    def create_experiment(self, name: str) -> str: ...

    def find_runs(self, experiment: str, tag: str, value: str) -> list[Held]: ...

    def create_run(self, experiment: str, name: str, started: int, tags: dict[str, str]) -> str: ...

    def log(
        self, run: str, points: list[Point], params: dict[str, str], tags: dict[str, str]
    ) -> None: ...

    def set_status(self, run: str, status: str, ended: int | None) -> None: ...

    def delete_tag(self, run: str, key: str) -> None: ...

    def delete_run(self, run: str) -> None: ...


def is_server(uri: str) -> bool:
    return scheme_of(uri) in ("http", "https")


def needs_mlflows_client(uri: str) -> bool:
    """Importing it takes seconds, so it is left for what plain requests can't do."""
    from importlib.metadata import entry_points

    settings = (n for n in os.environ if n.startswith(("MLFLOW_TRACKING_", "MLFLOW_WORKSPACE")))
    return (
        not is_server(uri)
        or not _LOGIN_VARIABLES.issuperset(settings)
        or os.path.exists(os.path.expanduser("~/.mlflow/credentials"))
        or bool(entry_points(group="mlflow.request_header_provider"))
    )


def open_tracking(uri: str, timeout: int) -> Tracking:
    require_extra("mlflow", "mirroring", "mlflow")
    if needs_mlflows_client(uri):
        from stepwell.integrations.mlflow.sdk import SdkTracking

        return SdkTracking(uri, timeout)
    from stepwell.integrations.mlflow.rest import RestTracking

    return RestTracking(uri, timeout)
