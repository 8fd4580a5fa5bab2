"""What a run must do on every backend that has jobs, through the real command."""

import json
import os
import signal
import sys
import sysconfig
from dataclasses import dataclass

import pytest
from engines import container_engine
from engines.base import NODE_ADDRESS, Engine
from engines.cluster import GATE, SECRET, Gate, configure
from engines.images import plain_python_image
from engines.jobs import only_on
from support import nodes
from support.projects import Project, is_running, wait_until
from support.wheels import OFFLINE, build_wheel

WHOLE = """
    import helpers

    @sw.step(tags=["far"])
    def train(data: sw.File, factor: int):
        context = sw.context()
        print("training on", data.name)
        sw.log_metric("score", helpers.scale(factor))
        (context.output_dir / "model.txt").write_text(data.read_text() + context.step_id)
        Path("made.txt").write_text(Path("settings.txt").read_text())
        return sw.File(context.output_dir / "model.txt")

    @sw.step(tags=["far"])
    def square(number):
        return number * number

    @sw.step
    def report(model: sw.File, squares):
        return [model.read_text(), sum(squares), sw.context().metrics["train"]["score"]]

    @sw.pipeline
    def main():
        return report(train(sw.File("data/é 1.csv"), 2), square.map(range(60)))
"""

HELD = """
    @sw.step(tags=["far"])
    def slow():
        saved = sw.context().checkpoint_dir / "epoch"
        found = saved.read_text() if saved.exists() else "nothing"
        saved.write_text("at the start")
        def save(*_):
            saved.write_text("at SIGTERM")
            os._exit(143)
        import signal
        signal.signal(signal.SIGTERM, save)
        print("halfway")
        gate("slow")
        return [found, sw.context().attempt]

    @sw.pipeline
    def main():
        return slow()
"""


@dataclass
class Cluster:
    engine: Engine
    project: Project
    gate: Gate
    store: str
    env: dict
    stored: object  # gives every stored key with its content

    def use(self, source, **keys):
        self.project.env |= self.engine.env
        env = self.env | {"GATE": self.gate.url}
        configure(self.project, self.store, env, far=self.engine.target | keys)
        self.project.pipeline(source)
        with open(self.project.root / "pipeline.py", "a") as file:
            file.write(GATE)
        return self.project

    def held_run(self, **keys):
        driver = self.use(HELD, **keys).start("run", "pipeline.py", "--json")
        wait_until(lambda: self.gate.arrivals["slow"] or driver.poll() is not None, 120)
        assert driver.poll() is None, driver.communicate()
        self.wait_for_the_journal()
        return driver

    def wait_for_the_journal(self):
        """On a bucket it is up to a second behind the run."""

        def statuses():
            return [step["status"] for step in self.project.json("show", "latest")["steps"]]

        wait_until(lambda: statuses() == ["running"])


def finished(driver, code=0):
    output, errors = driver.communicate(timeout=120)
    assert driver.returncode == code, errors
    return json.loads(output)


class Contract:
    def test_a_pipeline_is_whole_and_then_reused(self, cluster):
        project, engine = cluster.use(WHOLE), cluster.engine
        project.write("helpers.py", "def scale(x):\n    return x * 10\n")
        project.write("settings.txt", "fast")
        project.write("data/é 1.csv", "1,2;")
        project.write(".gitignore", "data/\nmade.txt\n")
        before = engine.submitted()
        first = project.run()
        assert first["result"] == ["1,2;train", 70210, 20]
        assert first.step("train")["target"] == "far"
        assert first.step("square")["items"] == {"ran": 60, "reused": 0, "failed": 0}
        assert "train | training on é 1.csv" in first.stderr
        assert (project.root / "made.txt").read_text() == "fast"
        assert engine.submitted() - before <= 6

        before = engine.submitted()
        second = project.run()
        assert set(second.statuses.values()) == {"reused"}
        assert engine.submitted() == before
        assert second.step("train")["metrics"] == {"score": 20}
        assert project.cli("logs", "latest", "train").stdout == "training on é 1.csv\n"
        assert project.cli("get", "latest", "train", "model.txt").stdout == "1,2;train"

        project.edit("helpers.py", "10", "100")
        third = project.run()
        assert third["result"][2] == 200
        assert third.statuses == {"train": "ran", "square": "reused", "report": "ran"}
        assert third.reasons("train") == [("code", "helpers.scale")]
        assert not [key for key, data in cluster.stored() if SECRET.encode() in data]
        assert not [key for key, _ in cluster.stored() if "_store/jobs/" in key]

    def test_a_failure_is_retried_by_the_driver_alone(self, cluster):
        project = cluster.use("""
            @sw.step(tags=["far"], retries=1)
            def fails():
                gate("fails", wait=False)
                raise ValueError(f"attempt {sw.context().attempt} of {sw.context().run_id}")

            @sw.pipeline
            def main():
                return fails()
        """)
        report = project.run(code=1)
        assert (
            report.step("fails")["error"]["message"] == f"ValueError: attempt 2 of {report['id']}"
        )
        assert cluster.gate.arrivals["fails"] == 2

    def test_logs_are_live_and_ctrl_c_ends_the_job(self, cluster):
        driver = cluster.held_run()
        wait_until(lambda: cluster.project.cli("logs", "latest", "slow").stdout == "halfway\n")
        driver.send_signal(signal.SIGINT)
        assert finished(driver, 130)["status"] == "cancelled"
        assert cluster.engine.active() == 0

    def test_a_preempted_step_goes_on_from_its_checkpoint(self, cluster):
        if cluster.engine.preempt is None:
            pytest.skip(f"{cluster.engine.name} doesn't pre-empt")
        driver = cluster.held_run()
        wait_until(lambda: b"at the start" in dict(cluster.stored()).values())
        if cloud := getattr(cluster.engine, "cloud", None):
            # The stand-in never gives the node back, so a poll must have seen the job running.
            polls = cloud.count("GET")
            wait_until(lambda: cloud.count("GET") > polls)
        cluster.engine.preempt()
        wait_until(lambda: cluster.gate.arrivals["slow"] == 2 or driver.poll() is not None, 120)
        cluster.gate.opened.add("slow")
        assert finished(driver)["result"] == [
            "at SIGTERM" if cluster.engine.warns else "at the start",
            1,
        ]


class TestEngines(Contract):
    @pytest.fixture
    def cluster(self, engine, node_minio, project):
        bucket, env = node_minio.new_store()

        def stored():
            keys = node_minio.keys(bucket)
            return [(key, node_minio.request("GET", f"{bucket}/{key}")) for key in keys]

        before = engine.leftovers()
        with Gate(NODE_ADDRESS) as gate:
            yield Cluster(engine, project, gate, f"s3://{bucket}/store", env, stored)
        assert engine.leftovers() <= before

    def test_resume_attaches_to_the_job_of_a_killed_driver(self, cluster):
        driver, project = cluster.held_run(), cluster.project
        driver.kill()
        driver.communicate()
        killed = project.json("show", "latest")
        assert killed["status"] == "interrupted"
        before = cluster.engine.submitted()
        resumed = project.start("resume", "latest", "--json")
        cluster.wait_for_the_journal()
        cluster.gate.opened.add("slow")
        report = finished(resumed)
        assert (report["id"], report["result"]) == (killed["id"], ["nothing", 1])
        assert cluster.gate.arrivals["slow"] == 1
        assert cluster.engine.submitted() == before

    def test_two_nodes_share_a_result_and_a_checkpoint(self, cluster):
        nodes.check_summing(cluster.use(nodes.SUMMING, nodes=2, **cluster.engine.together))

    def test_ctrl_c_lets_all_nodes_save_and_ends_them(self, cluster):
        driver = cluster.held_run(nodes=2, **cluster.engine.together)
        wait_until(lambda: cluster.gate.arrivals["slow"] == 2)
        driver.send_signal(signal.SIGINT)
        assert finished(driver, 130)["status"] == "cancelled"
        assert cluster.engine.active() == 0
        saved = [key for key, content in cluster.stored() if content == b"at SIGTERM"]
        assert len(saved) == 2 * cluster.engine.warns

    def test_a_target_has_its_own_packages(self, cluster, tmp_path):
        source = """
            @sw.step(tags=["far"])
            def version():
                import shape
                return shape.VERSION

            @sw.pipeline
            def main(): return version()
        """
        cluster.project.env["STEPWELL_CACHE"] = str(tmp_path / "cache")
        build_wheel(cluster.project.root / "wheels", "shape", "7")
        cluster.project.write(".gitignore", "wheels")
        project = cluster.use(source, packages=[*OFFLINE, "shape"], env={"HOME": str(tmp_path)})
        assert project.run()["result"] == "7"
        before = cluster.engine.submitted()
        assert project.run().statuses == {"version": "reused"}
        assert cluster.engine.submitted() == before

    def test_cancel_ends_the_job_of_a_killed_driver(self, cluster):
        driver = cluster.held_run()
        driver.kill()
        driver.communicate()
        assert cluster.engine.active() == 1
        report = cluster.project.json("cancel", "latest")
        assert (report["status"], report["survivors"]) == ("cancelled", [])
        assert cluster.engine.active() == 0

    @pytest.mark.long
    @pytest.mark.parametrize("ending", ["memory", "image", "unschedulable"])
    def test_an_ending_is_reported_as_what_it_is(self, cluster, ending):
        if ending not in cluster.engine.can:
            pytest.skip(f"{cluster.engine.name} has no such ending")
        source = """
            @sw.step(tags=["far"])
            def greedy():
                held = b"x" * (900 << 20)
                time.sleep(100)
                return len(held)

            @sw.pipeline
            def main():
                return greedy()
        """
        driver = cluster.use(source, **cluster.engine.can[ending]).start("run", "pipeline.py")
        _, errors = driver.communicate(timeout=150)
        assert driver.returncode in (1, 2)
        words = {"memory": "out of memory", "image": "image", "unschedulable": "can't be scheduled"}
        assert words[ending] in errors
        assert cluster.engine.active() == 0


@pytest.mark.slow
class TestLocalTargetWithItsOwnVariables(Contract):
    @pytest.fixture
    def cluster(self, project, tmp_path):
        store, started = tmp_path / "store", tmp_path / "started"
        started.touch()
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\necho $$ >>"{started}"\nexec "{sys.executable}" "$@"\n')
        python.chmod(0o755)

        def running():
            return [pid for pid in map(int, started.read_text().split()) if is_running(pid)]

        def stored():
            return [(str(path), path.read_bytes()) for path in store.rglob("*") if path.is_file()]

        engine = Engine(
            "local",
            {"python": str(python)},
            {},
            submitted=lambda: len(started.read_text().split()),
            active=lambda: len(running()),
            preempt=lambda: [os.kill(pid, signal.SIGTERM) for pid in running()],
        )
        with Gate("127.0.0.1") as gate:
            yield Cluster(engine, project, gate, str(store), {}, stored)


@pytest.mark.long
@pytest.mark.slow
def test_one_run_on_two_engines_and_then_on_none(project, node_minio, tmp_path_factory):
    from engines import ray_engine, slurm_engine

    bucket, env = node_minio.new_store()
    project.pipeline("""
        import numpy as np

        @sw.step(tags=["batch"])
        def shard(number):
            return np.arange(number).sum()

        @sw.step(tags=["gpu"])
        def train(shards):
            return np.array(shards) * 2

        @sw.step
        def total(weights):
            return int(weights.sum())

        @sw.pipeline
        def main():
            return total(train(shard.map([3, 4, 5])))
    """)
    with (
        slurm_engine.start(tmp_path_factory.mktemp("slurm")) as slurm,
        ray_engine.start(tmp_path_factory.mktemp("ray")) as ray,
    ):
        project.env |= slurm.env | ray.env
        configure(project, f"s3://{bucket}", env, batch=slurm.target, gpu=ray.target)
        first = project.run()
        assert first["result"] == 38
        assert [step["target"] for step in first["steps"]] == ["batch", "gpu", "__default__"]
        submitted = slurm.submitted(), ray.submitted()
        assert min(submitted) > 0

        second = project.run()
        assert (second["result"], set(second.statuses.values())) == (38, {"reused"})
        assert (slurm.submitted(), ray.submitted()) == submitted


@only_on("slurm", "ray", "kubernetes")
def test_training_over_gloo_on_two_nodes(engine, node_minio, project):
    bucket, env = node_minio.new_store()
    target = engine.target | engine.together | {"nodes": 2}
    if engine.name == "kubernetes":  # The image lacks PyTorch, so pods get this machine's.
        libraries = sysconfig.get_path("purelib")
        system = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
        target["volumes"] = [f"{libraries}:/host/site-packages:ro", f"{system}:/host/lib:ro"]
        target["env"] = {
            "PYTHONPATH": "/host/site-packages",
            "LD_LIBRARY_PATH": "/usr/lib:/host/lib",
        }
    project.env |= engine.env
    configure(project, f"s3://{bucket}/store", env, far=target)
    project.pipeline(nodes.TRAINING)
    nodes.check_training(project)


@only_on("container")
def test_a_plain_python_image_needs_no_build(engine, project):
    container_engine.load(engine, plain_python_image(), "localhost/plain:1")
    project.env |= engine.env
    configure(
        project, ".stepwell", {}, far=engine.target | {"image": "localhost/plain:1", "packages": []}
    )
    project.pipeline("""
        @sw.step(tags=["far"])
        def where(): return os.readlink("/bin/ls")

        @sw.pipeline
        def main(): return where()
    """)
    assert project.run()["result"] == "busybox"
