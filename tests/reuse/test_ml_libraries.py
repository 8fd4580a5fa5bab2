"""With a library's defaults, a step is reused as it is, on going back, and in another checkout."""

import shutil
import textwrap

import pytest
from support.projects import Project

pytestmark = [pytest.mark.slow, pytest.mark.extras]

PIPELINE = """
@sw.step
def train(n):
{body}

@sw.pipeline
def main(n: int = 1): return train(n)
"""
QUIET = {"WANDB_MODE": "offline", "DO_NOT_TRACK": "1", "DVC_NO_ANALYTICS": "1"}
STEPS = {
    "lightning": """
        import lightning as L, torch
        from lightning.pytorch.callbacks import ModelCheckpoint

        class Net(L.LightningModule):
            def __init__(self, rate):
                super().__init__()
                self.save_hyperparameters()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch, index):
                loss = self.layer(batch).sum()
                self.log("loss", loss)
                return loss
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)

        L.seed_everything(1)
        saver = ModelCheckpoint(monitor="loss")
        L.Trainer(max_epochs=2, callbacks=[saver]).fit(Net(n), torch.utils.data.DataLoader(torch.ones(4, 1)))
        return torch.load(saver.best_model_path)["epoch"], saver.best_model_path
    """,
    "transformers": """
        import datasets, transformers as t

        rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 4, "labels": [0, 1] * 2})
        sizes = dict(vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        model = t.BertForSequenceClassification(t.BertConfig(**sizes, intermediate_size=4))
        trainer = t.Trainer(model, t.TrainingArguments("out", num_train_epochs=n), train_dataset=rows)
        trainer.train()
        trainer.save_model("model")
        return t.AutoConfig.from_pretrained("model").hidden_size
    """,
    "datasets": """
        import datasets

        rows = datasets.load_dataset("csv", data_files="data.csv")["train"]
        return sum(rows.map(lambda row: {"y": row["x"] * n})["y"])
    """,
    "tensorboard": """
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter() as writer:
            writer.add_scalar("loss", n, 0)
    """,
    "mlflow": """
        import mlflow
        from sklearn.linear_model import Ridge

        mlflow.set_experiment("rents")
        mlflow.sklearn.autolog(log_models=False)
        with mlflow.start_run():
            Ridge(n).fit([[0], [1]], [0, 1])
            mlflow.log_text("done", "note.txt")
    """,
    "wandb": """
        import wandb

        with wandb.init(project="rents", config={"n": n}) as run:
            run.log({"loss": 1 / n})
    """,
    "dvclive": """
        from dvclive import Live

        with Live() as live:
            live.log_param("n", n)
            live.log_metric("loss", 1 / n)
            live.next_step()
    """,
    "optuna": """
        import optuna

        study = optuna.create_study()
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=n)
        return len(study.trials)
    """,
    "hydra": """
        import hydra

        with hydra.initialize(config_path="conf", version_base=None):
            return hydra.compose("config", [f"rate={n}"]).rate
    """,
}


def prepare(project, body):
    project.write("data.csv", "x\n1\n2\n")
    project.write("conf/config.yaml", "rate: 0")
    project.pipeline(PIPELINE.format(body=textwrap.indent(textwrap.dedent(body), "    ")))
    project.env.update(QUIET, HOME=str(project.write("../home/.keep", "").parent))
    project.call("git", "init", "-q")


def outcome(project, *flags):
    step = project.run(*flags).step("train")
    causes = [each["message"] for each in step["reasons"]]
    return step["status"] if step["status"] == "reused" else [*causes, *step.get("notes", ())]


@pytest.mark.parametrize("library", STEPS)
def test_a_step_is_reused_with_the_librarys_defaults(project, tmp_path, library):
    prepare(project, STEPS[library])
    seen = [outcome(project), outcome(project), outcome(project, "-p", "n=2"), outcome(project)]

    clone = Project(tmp_path / "colleague" / "clone")
    prepare(clone, STEPS[library])
    shutil.copytree(project.root / ".stepwell", clone.root / ".stepwell")
    clone.env.update(USER="ci", LOGNAME="ci", CI="true", PATH=f"/ci/bin:{clone.env['PATH']}")
    first, other = ["it has no earlier result"], ["the argument n changed from 1 to 2"]
    assert [*seen, outcome(clone)] == [first, "reused", other, "reused", "reused"]
