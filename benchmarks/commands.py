"""Times `exec`, sweeps, the search of runs, packages and nodes, each against the plain way."""

import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import harness
from harness import Project, expect, print_header, print_row

sys.path.insert(0, str(harness.ROOT / "tests"))
from support.wheels import build_wheel

ENVIRONMENT = "commands"
REPEATS = 3
TRAIN = """
import sys, joblib
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

def train(depth):
    rows, labels = make_classification(5000, random_state=0)
    return RandomForestClassifier(60, max_depth=depth, random_state=0).fit(rows, labels)

if __name__ == "__main__":
    for depth in sys.argv[1:]:
        joblib.dump(train(int(depth)), "model.pkl")
"""
PIPELINE = """
import stepwell as sw
from train import train

@sw.step
def fit(depth): sw.log_metric("trees", len(train(depth)))

@sw.pipeline
def main(depth: int = 1): fit(depth)
"""
SMALL = """
import stepwell as sw

@sw.step(tags=["far"])
def work(n):
    (sw.context().output_dir / "n").write_text(f"made {n}")
    sw.log_metric("n", n)

@sw.pipeline
def main(n: int = 0): work(n)
"""


def median(action: Callable[[], float]) -> str:
    return f"{statistics.median(action() for _ in range(REPEATS)):.2f}"


def compare(project: Project, title: str, plain: str, own: str) -> None:
    def cold() -> float:
        shutil.rmtree(project.folder / ".stepwell", ignore_errors=True)
        return project.run("sh", "-c", own).seconds

    alone = median(lambda: project.run("sh", "-c", plain).seconds) if plain else ""
    print_row([title, alone, median(cold), median(lambda: project.run("sh", "-c", own).seconds)])


def measure(project: Project) -> None:
    for name, text in ("train.py", TRAIN), ("fit.py", PIPELINE), ("small.py", SMALL):
        (project.folder / name).write_text(text)
    (project.folder / ".gitignore").write_text("*.pkl\n*.txt\n")
    commit = "git -c user.name=a -c user.email=a@example.invalid commit -qm a"
    project.run("sh", "-c", f"git init -q && git add . && {commit}")
    print_header("Seconds", "Plain", "Cold", "Reused")
    for title, line in [
        ("`exec` of `true`", "true"),
        ("`exec` of a scikit-learn training", "python train.py 8"),
        ("`exec` with 80 MB of output", "seq 10000000 > numbers.txt"),
    ]:
        compare(project, title, line, f"stepwell exec -- {line}")
    sweep = "stepwell run fit.py --sweep depth=2,3,4,5,6,7,8,9"
    compare(project, "A sweep of 8 trainings", "python train.py 2 3 4 5 6 7 8 9", sweep)
    build_wheel(project.folder / "wheels", "shape", "1")
    for title, target in [
        ("An empty step", "{}"),
        ("The same with `packages`", "{packages: [--no-index, -f wheels, shape]}"),
        ("The same on 2 local nodes", "{nodes: 2}"),
    ]:
        (project.folder / "stepwell.yaml").write_text(f"compute: {{far: {target}}}")
        compare(project, title, "", "stepwell run small.py")
    (project.folder / "stepwell.yaml").unlink()
    (project.folder / "made").write_text("made 1")
    values = ",".join(map(str, range(1, 301)))
    took = project.run("stepwell", "run", "small.py", "--sweep", f"n={values}").seconds
    print_row(["A sweep of 300 empty steps", "", f"{took:.2f}", ""])
    for words in "runs --sort -work.n -n 1", "origin made":
        found = project.run("stepwell", *words.split()).output
        expect(words, "n=300" in found or "made by the step work" in found, True)
        seconds = median(lambda words=words: project.run("stepwell", *words.split()).seconds)
        print_row([f"`{words}`, among those", "", "", seconds])


def main() -> None:
    if not harness.is_isolated():
        harness.install(ENVIRONMENT, [str(harness.ROOT), "scikit-learn"])
        harness.restart_isolated(sys.executable)
    with harness.scratch() as folder:
        measure(Project(Path(folder), ENVIRONMENT))


if __name__ == "__main__":
    main()
