"""Parameters come from a file, and `-p` overrides them, also by a dotted name."""

import pytest

PIPELINE = """
import dataclasses, datetime

@dataclasses.dataclass
class Training:
    rate: float = 0.1
    name: str = "a"
    layers: tuple[int, ...] = (1,)

@sw.step
def show(*given):
    assert not Path("stop").exists()
    return repr(given)

@sw.pipeline
def main(train=Training(), free={"a": {"b": 1}}, text="", day: datetime.date | None = None):
    return show(train, free, text, day)
"""
FILES = {
    "p.yaml": "train:\r\n  rate: 1e-3\r\n  layers: [2, 3]\r\ntext: '1'\r\nday: 2025-01-31\r\n",
    "p.json": '\ufeff{"train": {"rate": 1e-3, "layers": [2, 3]}, "text": "1", "day": "2025-01-31"}',
    "p.toml": "text = '1'\nday = 2025-01-31\n[train]\nrate = 1e-3\nlayers = [2, 3]\n",
}
EXPECTED = (
    "(Training(rate=0.001, name='7', layers=(2, 3)), {'a': {'b': 2.5}}, '1', "
    "datetime.date(2025, 1, 31))"
)
OVERRIDES = ("-p", "train.name=7", "-p", "free.a.b=2.5")


@pytest.mark.parametrize(
    "name", ["p.yaml", *(pytest.param(e, marks=pytest.mark.slow) for e in ("p.json", "p.toml"))]
)
def test_a_file_gives_parameters_and_dotted_names_override_its_entries(project, name):
    project.pipeline(PIPELINE), project.write(name, FILES[name].encode())
    assert project.run("--params-file", name, *OVERRIDES)["result"] == EXPECTED
    assert "train.rate=0.001 train.name=7" in project.cli("show").stdout


@pytest.mark.slow
def test_an_edit_to_the_file_counts_but_not_for_a_run_that_is_resumed(project):
    project.pipeline(PIPELINE), project.write("p.yaml", FILES["p.yaml"]), project.write("stop", "")
    project.run("--params-file", "p.yaml", *OVERRIDES, code=1)
    (project.root / "stop").unlink()
    project.edit("p.yaml", "1e-3", "5")
    assert project.json("resume")["result"] == EXPECTED
    assert "rate=5.0" in project.run("--params-file", "p.yaml")["result"]
    assert "train.rate" in project.cli("diff").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("- 1", [], "isn't a mapping"),
        ("train: [", [], "isn't valid YAML"),
        ("trian: {}", [], "Did you mean 'train'"),
        ("", ["-p", "train.rat=1"], "Did you mean 'rate'"),
        ("", ["-p", "train.rate=fast"], "doesn't convert to float"),
        ("", ["-p", "text.a=1"], "has no entry 'a'"),
    ],
)
def test_a_mistake_is_named(project, text, flags, cause):
    project.pipeline(PIPELINE), project.write("p.yaml", text)
    assert (
        cause in project.cli("run", "pipeline.py", "--params-file", "p.yaml", *flags, code=2).stderr
    )


@pytest.mark.slow
def test_aliases_secrets_and_dotted_names_in_a_file(project):
    project.pipeline("""
        import pydantic

        class Model(pydantic.BaseModel):
            rate: float = pydantic.Field(0.1, alias="learning-rate")
            depth: int = 1

        @sw.step
        def show(model, table): return model.rate, model.depth, table

        @sw.pipeline
        def main(model: Model = Model(), table: dict = {"n": 1}, api_key: str = ""):
            return show(model, table)
    """)
    project.write("p.yaml", "model: {learning-rate: 0.7}\ntable.n: 5\napi_key: Abc123SecretZZ99\n")
    report = project.run("--params-file", "p.yaml", "-p", "model.depth=3", "-p", 'table={"n": 9}')
    assert (report["result"], report["params"]["api_key"]) == ([0.7, 3, {"n": 9}], "***")
    stored = (each for each in (project.root / ".stepwell").rglob("*") if each.is_file())
    assert not [each for each in stored if b"Abc123SecretZZ99" in each.read_bytes()]
