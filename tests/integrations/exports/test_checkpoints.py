"""A platform's second try, and its next run, go on from an exported step's checkpoint."""

import os
import signal

import pytest
from integrations.exports.job_runner import PipelineRun, export_quickly
from support.projects import wait_until

pytestmark = pytest.mark.slow


def test_an_exported_step_goes_on_from_its_checkpoint_on_another_machine(s3_bucket, project):
    project.env |= s3_bucket.env
    project.write(
        "stepwell.yaml",
        f"""
        store: {s3_bucket.url}
        compute: {{__default__: {{backend: azureml, cluster_name: cpu, environment: "train:3"}}}}
        """,
    )
    project.write("data.txt", "rows")
    project.pipeline("""
        @sw.step
        def train():
            saved, rows = sw.context().checkpoint_dir / "model", Path("data.txt").read_text()
            epoch = int(saved.read_text()) + 1 if saved.exists() else 0
            sw.log_metric("epoch", epoch, step=epoch)
            (sw.context().output_dir / f"epoch-{epoch}").write_text(rows)
            saved.write_text(str(epoch))
            if epoch == 0:
                time.sleep(100)
            assert epoch > 1
            return sorted(os.listdir(sw.context().output_dir))

        @sw.pipeline
        def main(): return train()
    """)
    export_quickly(project, "pipeline.py")

    def on_machine(name, run_id):
        return PipelineRun(project, run_id, env={"XDG_CACHE_HOME": str(project.root.parent / name)})

    with on_machine("a", "first").start("train") as process:
        wait_until(lambda: ".out/index.json" in " ".join(s3_bucket.keys()))
        os.killpg(process.pid, signal.SIGKILL)
    again = on_machine("b", "first").run()
    assert again.codes == {"train": 1}
    assert "goes on from its checkpoint" in again.logs["train"]
    report = on_machine("c", "second").run().report()
    assert report["result"] == ["epoch-0", "epoch-1", "epoch-2"]
