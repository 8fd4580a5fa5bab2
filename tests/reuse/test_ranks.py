"""The usual ways to train in several processes work in a step, and every rank's reads count."""

import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.extras]

WORK = """
import torch, torch.distributed as dist
from pathlib import Path

def total(rank):
    value = torch.tensor(float(Path(f"shard-{rank}.txt").read_text()))
    dist.all_reduce(value)
    if rank == 0:
        Path("total.txt").write_text(str(value.item()))

def spawned(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29617", rank=rank, world_size=2)
    total(rank)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    total(dist.get_rank())
"""
LIGHTNING = """
import lightning, work

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index): return self.layer(batch).sum()
    def on_train_end(self): work.total(self.global_rank)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)

def fit(rows, strategy="ddp"):
    sw.log_metric("calls", 1)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1)
    trainer.fit(Net(), torch.utils.data.DataLoader(rows, batch_size=2))
"""
WAYS = {
    "lightning": "from net import fit; fit(rows)",
    "fabric": (
        "import lightning, work; fabric = lightning.Fabric(accelerator='cpu', devices=2); "
        "fabric.launch(); work.total(fabric.global_rank)"
    ),
    "spawn": "import work; torch.multiprocessing.spawn(work.spawned, nprocs=2)",
    "torchrun": "subprocess.call('torchrun --standalone --nproc-per-node 2 work.py'.split())",
    "accelerate": (
        "subprocess.run('accelerate launch --multi_gpu --num_processes 2 --main_process_port 29618"
        " work.py'.split(), check=True)"
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_all_ranks_count_and_no_other_step_runs_again(project, way):
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
    project.write("work.py", WORK)
    project.write("net.py", "import torch, stepwell as sw" + LIGHTNING)
    project.write("shard-0.txt", "1"), project.write("shard-1.txt", "2")
    project.pipeline(f"""
        import subprocess, torch

        @sw.step
        def load():
            executed("load")
            return torch.ones(8, 2)

        @sw.step
        def train(rows):
            {WAYS[way]}
            if os.environ.get("LOCAL_RANK") != "1":
                return float(Path("total.txt").read_text())

        @sw.pipeline
        def main():
            return train(load())
    """)
    first = project.run()
    assert (first["result"], first.step("train").get("notes")) == (3, None)
    assert project.executions() == {"load": 1}
    assert first.step("train")["metrics"] == ({"calls": 1} if way == "lightning" else {})
    project.edit("pipeline.py", "return train(load())", "rows = load()\n    return train(rows)")
    assert project.run().reasons("train") == []
    project.write("shard-1.txt", "5")
    planned = project.json("plan", "pipeline.py")["steps"][1]
    assert [each["subject"] for each in planned["reasons"]] == ["shard-1.txt"]
    if way == "fabric":
        project.write("shard-1.txt", "five")
        assert (
            "on local rank 1: ValueError" in project.run(code=1).step("train")["error"]["message"]
        )
