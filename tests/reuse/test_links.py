"""Objects that a call's arguments share stay shared, or the run fails and says what to do."""

import sys

import pytest
from integrations.exports.job_runner import PipelineRun, export_quickly
from support.doc_pages import follow

MODELS = """
    from dataclasses import dataclass

    class Model:
        def __init__(self, settings=None):
            self.weights, self.settings = [1.0], settings

    class Optimizer:
        def __init__(self, weights, rate=1.0):
            self.weights, self.rate = weights, rate

    @dataclass
    class Training:
        model: Model
        optimizer: Optimizer

    @sw.step
    def train(optimizer, model):
        executed("train")
        optimizer.weights[0] += optimizer.rate
        return model.weights[0]
"""


def test_arguments_stay_linked_however_they_reach_the_call(project):
    project.pipeline(
        MODELS
        + """
    @sw.step
    def build(note) -> tuple[Model, Optimizer, list]:
        model = Model()
        return model, Optimizer(model.weights), [note]

    @sw.step
    def training() -> Training:
        return Training(model := Model(), Optimizer(model.weights, 2.0))

    @sw.step
    def sweep():
        model = Model()
        return {"model": model, "optimizers": [Optimizer(model.weights, 3.0)]}

    @sw.step
    def same(one, other):
        return one is other

    @sw.pipeline(dynamic=True)
    def inner(model, optimizer):
        again = training()
        return train(optimizer, model), again.optimizer, again.model

    @sw.pipeline
    def main(note: str = "a", rates: list[float] = [4.0]):
        model, optimizer, notes = build(note)
        made, swept, own, rows = training(), sweep(), Model(), [1]
        dynamic = inner(own, Optimizer(own.weights, 7.0))
        return [
            train(optimizer, model),
            train(made.optimizer, made.model),
            train.map(swept["optimizers"], model=swept["model"]),
            train.map([Optimizer(own.weights, rate) for rate in rates], model=own),
            train(Optimizer(own.weights, 6.0), own),
            train(Optimizer([1.0], 6.0), own),
            [dynamic[0], train(dynamic[1], dynamic[2])],
            [same(rows, rows), same(rows, [1]), same(swept, swept), same(swept, sweep())],
        ]
    """
    )
    others = [7.0, 1.0, [8.0, 3.0], [True, False, True, False]]
    assert project.run()["result"] == [2.0, 3.0, [4.0], [5.0], *others]
    project.executions()
    # Neither a part that isn't linked nor another item is in a task's key.
    again = project.run("-p", "note=b", "-p", "rates=[9, 4]")
    assert again["result"] == [2.0, 3.0, [4.0], [10.0, 5.0], *others]
    assert project.executions() == {"train": 1}


BROKEN = (
    MODELS
    + """
    MODEL = Model()

    @sw.step
    def build(settings=None):
        return Model(settings)

    @sw.step
    def optimizer_for(model):
        return Optimizer(model.weights)

    @sw.step
    def check(value):
        return value

    @sw.step
    def train_global(optimizer):
        optimizer.weights[0] += 1
        return MODEL.weights[0]

    @sw.step
    def fit(model, settings):
        model.weights[0] = settings["start"]
        return model.weights[0]

    @sw.pipeline
    def two_steps():
        model = build()
        return train(optimizer_for(model), check(model))

    @sw.pipeline(dynamic=True)
    def inner(model, optimizer):
        return train(optimizer, model)

    @sw.pipeline
    def dynamic():
        model = build()
        return inner(model, optimizer_for(model))

    @sw.pipeline
    def from_the_body():
        model = Model()
        return train(optimizer_for(model), model)

    @sw.pipeline
    def with_a_global():
        return train_global(Optimizer(MODEL.weights))

    @sw.pipeline
    def passing_through():
        settings = {"start": 5.0}
        both = [Model(), Model()]
        check(both), fit(both[0], settings), check(both[1])
        return fit(build(check(settings)), settings)
    """
)


@pytest.mark.parametrize(
    ("name", "other", "remedy"),
    [
        ("two_steps", "the argument model", "Return both from one step"),
        ("dynamic", "the argument model", "Return both from one step"),
        ("from_the_body", "the argument model", "Return both from one step"),
        ("with_a_global", "the global pipeline.MODEL", "Pass both as arguments"),
    ],
)
def test_a_link_that_cannot_be_kept_fails_the_run(project, name, other, remedy):
    project.pipeline(BROKEN)
    for _ in range(2 if name == "two_steps" else 1):
        told = " ".join(project.run(target=f"pipeline.py:{name}", code=1).stderr.split())
        assert f"the argument optimizer and {other} as separate copies" in told
        assert remedy in told


def test_data_that_is_only_passed_through_is_no_broken_link(project):
    project.pipeline(BROKEN)
    report = project.run(target="pipeline.py:passing_through")
    assert report["result"] == 5.0 and "cop" not in report.stderr


@pytest.mark.slow
@pytest.mark.extras
def test_links_are_kept_or_refused_across_exported_tasks(project):
    image = f"registry.example/train@sha256:{'1' * 64}"
    target = f'{{backend: azureml, cluster_name: cpu, image: "{image}"}}'
    project.write("stepwell.yaml", f"compute: {{__default__: {target}}}")
    project.pipeline(
        MODELS
        + """
    @sw.step
    def training() -> Training:
        return Training(model := Model(), Optimizer(model.weights))

    @sw.step
    def optimizer_for(model):
        return Optimizer(model.weights)

    @sw.step
    def check(weight):
        assert weight == 2.0

    @sw.pipeline
    def main():
        linked, apart = training(), training()
        check(train(linked.optimizer, linked.model))
        train.options(name="broken")(optimizer_for(apart.model), apart.model)
    """
    )
    export_quickly(project, "pipeline.py")
    report = PipelineRun(project, "linked").run().report()
    assert (report.statuses["check"], report.statuses["broken"]) == ("ran", "failed")
    assert "as separate copies" in report.step("broken")["error"]["message"]


@pytest.mark.slow
@pytest.mark.extras
def test_the_example_in_the_manual(project):
    assert follow("docs/copies.md", project) == 1


@pytest.mark.slow
@pytest.mark.extras
def test_pytorch_trains_as_in_a_script(project):
    project.pipeline("""
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.unused = torch.nn.ModuleList(torch.nn.ReLU() for _ in range(600))
                self.encode, self.decode = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
                self.decode.weight = torch.nn.Parameter(self.encode.weight.t())

            def forward(self, x):
                return self.decode(self.encode(x)).sum()

        torch.manual_seed(0)
        MODEL = Net()

        @sw.step
        def build():
            torch.manual_seed(0)
            model = Net()
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

        @sw.step
        def optimizer_for(model):
            return torch.optim.SGD(model.parameters(), lr=0.1)

        def epochs(model, optimizer, scheduler=None):
            for _ in range(3):
                model(torch.ones(2)).backward()
                optimizer.step()
                model.zero_grad()
                scheduler and scheduler.step()
            return model

        train = sw.step(epochs)

        @sw.step
        def train_global(optimizer):
            return epochs(MODEL, optimizer)

        @sw.step
        def score(model, before):
            return model(torch.ones(2)).item()

        @sw.pipeline
        def main():
            made = build()
            return score(train(made[0], made[1], made[2]), made[0])

        @sw.pipeline
        def broken():
            model = build()[0]
            own = torch.optim.SGD(MODEL.parameters(), lr=0.1)
            return train(model, optimizer_for(model)), train_global(own)

        if __name__ == "__main__":
            print(main())
    """)
    plain = float(project.call(sys.executable, "pipeline.py").stdout)
    assert project.run()["result"] == plain
    broken = project.run(target="pipeline.py:broken", code=1)
    assert (broken.statuses["epochs"], broken.statuses["train_global"]) == ("failed", "failed")
    assert " ".join(broken.stderr.split()).count("as separate copies") >= 2
