"""The CPU time of `stepwell run` and of `kedro run` on the tests' Kedro project, small and large.

tests/servers/isolated.sh .venv/bin/python benchmarks/kedro_project.py
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.kedro_projects import KEDRO, KedroProject, ran

REPEATS = 3


def cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def one_round(project: KedroProject) -> list[float]:
    def timed(work, *words):
        began = cpu_seconds()
        done = work(*words)
        seconds.append(cpu_seconds() - began)
        return done

    def clear() -> None:
        for folder in [project.root / ".stepwell", *project.root.glob("data/0[2-9]*")]:
            shutil.rmtree(folder, ignore_errors=True)

    seconds: list[float] = []
    clear()
    timed(project.call, KEDRO, "run")
    clear()
    runs = [timed(project.run), timed(project.run), timed(project.run, "-p", "weak.alpha=5")]
    assert [len(ran(each)) for each in runs] == [8, 0, 2]
    return seconds


def main() -> None:
    print("| Rows | `kedro run` | Cold | Unchanged | One parameter changed |\n" + "|---" * 5 + "|")
    for rows in (200, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            project = KedroProject(Path(folder).resolve() / "rents").rents(rows)
            project.env.pop("PYTHONDONTWRITEBYTECODE", None)
            rounds = [one_round(project) for _ in range(REPEATS)]
        print(f"| {rows:,} |", *(f"{median(each):.1f} |" for each in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
