"""Any other tracking URI or way of logging in, through MLflow's own client."""

import os
from functools import cached_property
from typing import Any

from stepwell.integrations.mlflow.tracking import Experiment, Held, Point, RefusedError


class SdkTracking:
    """It sets variables, so it belongs in the mirror's process."""

    def __init__(self, uri: str, timeout: int) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = str(timeout)
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        import mlflow

        self._uri = uri
        self._mlflow = mlflow

    @cached_property
    def _client(self) -> Any:
        """Made by the first call, which is timed, as it may wait for a database."""
        return self._mlflow.MlflowClient(self._uri)

    def find_experiment(self, name: str) -> Experiment | None:
        found = self._client.get_experiment_by_name(name)
        return found and Experiment(found.experiment_id, found.lifecycle_stage == "deleted")

    def create_experiment(self, name: str) -> str:
        return str(self._client.create_experiment(name))

    def find_runs(self, experiment: str, tag: str, value: str) -> list[Held]:
        found: list[Held] = []
        token = None
        while True:
            page = self._client.search_runs(
                [experiment], f"tags.`{tag}` = '{value}'", page_token=token
            )
            for run in page:
                info, data = run.info, run.data
                found.append(Held(info.run_id, info.status, data.params, data.tags, data.metrics))
            if not (token := page.token):
                return found

    def create_run(self, experiment: str, name: str, started: int, tags: dict[str, str]) -> str:
        return str(self._client.create_run(experiment, started, dict(tags), name).info.run_id)

    def log(
        self, run: str, points: list[Point], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        entities = self._mlflow.entities
        try:
            self._client.log_batch(
                run,
                [entities.Metric(*point) for point in points],
                [entities.Param(*param) for param in params.items()],
                [entities.RunTag(*tag) for tag in tags.items()],
                synchronous=True,
            )
        except self._mlflow.MlflowException as error:
            if error.get_http_status_code() in (400, 403):
                raise RefusedError(error.message[:300].rstrip(".")) from None
            raise

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        if ended is None:
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status, ended)

    def delete_tag(self, run: str, key: str) -> None:
        self._client.delete_tag(run, key)

    def delete_run(self, run: str) -> None:
        self._client.delete_run(run)
