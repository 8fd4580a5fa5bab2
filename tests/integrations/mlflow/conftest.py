import uuid

import pytest
from servers.mlflow_server import NO_TELEMETRY, MlflowServer
from servers.proxy import Proxy


class Tracked:
    """This is a fresh experiment on the server. Clients reach it through `proxy`."""

    def __init__(self, server, proxy):
        self.server, self.proxy = server, proxy
        self.experiment = f"essai {uuid.uuid4().hex[:8]} é"

    @property
    def experiment_id(self):
        found = self.server.get("experiments/get-by-name", experiment_name=self.experiment)
        return found["experiment"]["experiment_id"]

    def runs(self):
        """Give the experiment's runs by name, which no two of them may share."""
        try:
            found = self.server.post("runs/search", experiment_ids=[self.experiment_id])
        except RuntimeError:
            return {}
        runs = {}
        for run in found.get("runs", ()):
            assert run["info"]["run_name"] not in runs
            runs[run["info"]["run_name"]] = run["info"] | {
                kind: {each["key"]: each["value"] for each in run["data"].get(kind, ())}
                for kind in ("params", "tags", "metrics")
            }
        return runs

    def statuses(self):
        return {name: run["status"] for name, run in self.runs().items()}

    def history(self, run, key):
        query = {"run_id": run["run_id"], "metric_key": key, "max_results": 25000}
        points = self.server.get("metrics/get-history", **query)["metrics"]
        points.sort(key=lambda point: (point["step"], point["timestamp"]))
        return [(point["step"], point["value"]) for point in points]


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def tracked(mlflow_server, project, tmp_path):
    """`project` mirrors to it."""
    with Proxy(mlflow_server.port) as proxy:
        project.env = {k: v for k, v in project.env.items() if not k.startswith("MLFLOW_")}
        project.env |= {"HOME": str(tmp_path), "MLFLOW_HTTP_REQUEST_TIMEOUT": "100"}
        project.env |= {"SERVER": proxy.url, "no_proxy": "*", **NO_TELEMETRY}
        project.write("stepwell.yaml", "mlflow:\n  tracking_uri: ${SERVER}\n")
        yield Tracked(mlflow_server, proxy)
