"""Time `stepwell run` and `kedro run` on the tests' Kedro project, and on one of 300 nodes.

tests/servers/isolated.sh .venv/bin/python benchmarks/kedro_project.py
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import SETTLING_SECONDS, print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.kedro_projects import KEDRO, KedroProject, ran

REPEATS = 3
CHAINS = """
def add(value, amount=1):
    return value + amount

def nodes():
    for chain in range(30):
        yield Node(add, "params:start", f"v{chain}_0", name=f"n{chain}_0")
        for link in range(1, 10):
            inputs = [f"v{chain}_{link - 1}", *["params:weak.alpha"] * (chain == 0 and link > 7)]
            yield Node(add, inputs, f"v{chain}_{link}", name=f"n{chain}_{link}")
"""
PROJECTS: dict[str, tuple[int, Callable[[KedroProject], KedroProject]]] = {
    "8 nodes, 200 rows": (8, lambda project: project.rents(200)),
    "8 nodes, 1,000,000 rows": (8, lambda project: project.rents(1_000_000)),
    "300 trivial nodes": (300, lambda e: e.small(CHAINS, "{}", "{start: 0, weak: {alpha: 1}}")),
}


def one_round(project: KedroProject, nodes: int) -> list[float]:
    def timed(work, *words):
        began = time.perf_counter()
        done = work(*words)
        seconds.append(time.perf_counter() - began)
        return done

    def clear() -> None:
        for folder in [project.root / ".stepwell", *project.root.glob("data/0[2-9]*")]:
            shutil.rmtree(folder, ignore_errors=True)

    seconds: list[float] = []
    clear()
    timed(project.call, KEDRO, "run")
    clear()
    runs = [timed(project.run), timed(project.run), timed(project.run, "-p", "weak.alpha=5")]
    assert [len(ran(each)) for each in runs] == [nodes, 0, 2]
    return seconds


def main() -> None:
    print_header("Project", "`kedro run`", "Cold", "Unchanged", "One parameter changed")
    for title, (nodes, fill) in PROJECTS.items():
        with tempfile.TemporaryDirectory() as folder:
            project = fill(KedroProject(Path(folder).resolve() / "project"))
            project.env.pop("PYTHONDONTWRITEBYTECODE", None)
            time.sleep(SETTLING_SECONDS)
            rounds = [one_round(project, nodes) for _ in range(REPEATS)]
        print_row([title, *(f"{median(each):.1f}" for each in zip(*rounds, strict=True))])


if __name__ == "__main__":
    main()
