from contextlib import closing
from types import SimpleNamespace

import pytest
from support.projects import Project
from web.serving import serving

from stepwell.store.store import Store

PIPELINE = """
import base64

ATTACK = "<img src=x onerror='window.ran=1'><script>window.ran=1</script>"
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)

class Model:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("unpickled"),)

def scale(alpha):
    return alpha * 2

@sw.step
def load(data: sw.File):
    return Path(data).read_text() + Path("rules.txt").read_text()

@sw.step(tags=["gpu"])
def train(text, alpha):
    for epoch in range(2000):
        sw.log_metric("loss", 99 if epoch == 777 else scale(alpha) / (epoch + 1), step=epoch)
    sw.log_metric("gap", float("nan"))
    print("\\x1b[32mgreen\\x1b[0m", ATTACK, "10%\\r100%", sep="\\n")
    out = sw.context().output_dir
    script = "<script>window.ran=1; fetch('/leak')</script>"
    (out / "report.html").write_text(f"<h1>Report</h1>{script}<img src='/leak'>")
    (out / "plot.svg").write_text(
        f"<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'>{script}</svg>"
    )
    (out / "pixel.png").write_bytes(base64.b64decode(PIXEL))
    (out / "table.csv").write_text(f'name,score\\n"{ATTACK}",1\\n')
    (out / "100% #1? <b>é.js").write_text("window.ran=1")
    return Model()

@sw.step(name="<i>score #1?")
def score(file: sw.File):
    text = Path(file).read_text()
    if text == "bad":
        raise ValueError(ATTACK)
    sw.log_metric("length", len(text))
    (sw.context().output_dir / "copy.txt").write_text(text)
    return len(text)

@sw.pipeline(dynamic=True)
def choose(lengths):
    return total(lengths)

@sw.step
def total(lengths):
    return sum(lengths)

@sw.step
def report(number):
    return number

@sw.pipeline
def main(data: sw.File = sw.File("data.csv"), alpha: float = 0.5, seed: int = 2**63 + 1):
    text = load(data)
    train(text, alpha)
    return report(choose(score.options(allow_failures=1).map(sw.files("items/*"))))
"""


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Make three real runs. The second has other code, parameter and data; the third repeats it."""
    project = Project(tmp_path_factory.mktemp("web") / "my projé")
    project.pipeline(PIPELINE)
    project.write("stepwell.yaml", "compute: {gpu: {backend: local}}")
    files = {"data.csv": "1", "rules.txt": "private", "items/a": "a", "items/b": "b"}
    for name, text in files.items():
        project.write(name, text)
    first = project.run("--label", "build=41")
    project.edit("pipeline.py", "alpha * 2", "alpha * 3")
    files = {"data.csv": "2", "rules.txt": "private!", "items/b": "bbb", "items/c": "bad"}
    for name, text in files.items():
        project.write(name, text)
    second = project.run("-p", "alpha=0.1", "--label", "build=<b>42</b>")
    third = project.run("-p", "alpha=0.1")
    ids = {"first": first["id"], "second": second["id"], "third": third["id"]}
    return SimpleNamespace(project=project, store=project.root / ".stepwell", **ids)


@pytest.fixture(scope="session")
def client(runs):
    with serving(runs.store) as served:
        yield served


@pytest.fixture
def store(tmp_path):
    with closing(Store(str(tmp_path / "store"), tmp_path, create=True)) as opened:
        yield opened
