"""Time runs with and without mirroring to MLflow. The CPU time leaves out the server's.

tests/servers/isolated.sh .venv/bin/python benchmarks/mirroring.py
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from servers.mlflow_server import MlflowServer
from support.projects import Project

PIPELINE = """
@sw.step
def work(earlier, seconds):
    time.sleep(seconds)
    sw.log_metric("number", earlier)
    return earlier + 1

@sw.pipeline
def main(steps: int, seconds: float = 0):
    value = 0
    for _ in range(steps):
        value = work(value, seconds)
"""
CASES = {
    "3 steps, reused": ["-p", "steps=3"],
    "100 steps, reused": ["-p", "steps=100"],
    "3 steps of 1 s each": ["-p", "steps=3", "-p", "seconds=1", "--no-cache"],
}
REPEATS = 3


def seconds(project: Project, config: str, flags: list[str]) -> tuple[float, float]:
    """On the clock, and of CPU."""
    project.write("stepwell.yaml", config)
    before = os.times()
    run = project.run(*flags)
    _, _, user, system, took = (a - b for a, b in zip(os.times(), before, strict=True))
    assert ("Mirrored to MLflow" in run.stderr) == bool(config), run.stderr
    return took, user + system


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, MlflowServer(Path(folder)) as server:
        project = Project(Path(folder, "project"))
        project.pipeline(PIPELINE)
        configs = {
            "no mirror": "",
            "server": f"mlflow: {{tracking_uri: 'http://127.0.0.1:{server.port}'}}",
            "sqlite": "mlflow: {tracking_uri: 'sqlite:///mlflow.db'}",
        }
        for case, flags in CASES.items():
            for name, config in configs.items():
                times = [seconds(project, config, flags) for _ in range(REPEATS + 1)]
                took, cpu = map(median, zip(*times[1:], strict=True))
                print(f"{case:<22}{name:<12}{took:.2f} s, {cpu:.2f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
