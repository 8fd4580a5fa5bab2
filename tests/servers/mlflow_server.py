"""This starts a real MLflow server, and talks to it without the code under test."""

import json
import sys
from pathlib import Path
from urllib.parse import urlencode

from servers.processes import Server

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


class MlflowServer(Server):
    def command(self):
        program = str(Path(sys.executable).with_name("mlflow"))
        options = ["--port", str(self.port), "--workers", "1"]
        store = ["--backend-store-uri", "sqlite:///mlflow.db"]
        env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **NO_TELEMETRY}
        return [program, "server", *options, *store], env

    def signed(self, method, path, query, headers):
        return f"/api/2.0/mlflow{path}?{urlencode(query)}", {"Content-Type": "application/json"}

    def is_ready(self):
        try:
            return bool(self.get("experiments/get", experiment_id=0))
        except (OSError, RuntimeError):
            return False

    def get(self, path, **query):
        return json.loads(self.request("GET", path, query=query))

    def post(self, path, **fields):
        return json.loads(self.request("POST", path, json.dumps(fields).encode()))
