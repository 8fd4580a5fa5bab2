"""Time ordinary ML work in Stepwell and as plain Python. See docs/benchmarks.md."""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median

import harness
from harness import Project, expect, print_header, print_row, progress

SOURCES = harness.WORKLOADS / "real"
REQUIREMENTS = (str(harness.ROOT), "pandas", "pillow", "pyarrow", "scikit-learn", "torch")
WORKLOADS = {
    "imports_on_top": "Four steps, with pandas, scikit-learn and PyTorch imported at the top",
    "imports_in_steps": "The same, imported inside each step",
    "lazy_model": "A map of 20 whose model loads through `functools.cache` in 2 s",
    "shared_array": "A map of 300, given a 200 MB array from an earlier step",
    "small_files": "A map of 2,000, each compressing a small file that it opens by its path",
    "small_images": "One step that decodes 10,000 small images",
}
SETTLING_SECONDS = 2  # Stepwell hashes a file each time while its stamp is younger than this.


def one_round(name: str, scratch: Path, python: Path) -> list[float]:
    """Time the plain script, and then a cold run, a cached one, and one after an edit."""
    files = (SOURCES / f"{each}.py" for each in (name, "plain", "make_data"))
    project = Project(scratch, "real", *files)
    project.env["PATH"] = f"{python.parent}:{project.env['PATH']}"
    project.run("python", "make_data.py", name)
    time.sleep(SETTLING_SECONDS)
    runs = [project.run("python", "plain.py", name)]
    runs += [project.run("stepwell", "run", f"{name}.py") for _ in range(2)]
    source = project.folder / f"{name}.py"
    source.write_text(source.read_text().replace(" + 0\n", " + 1\n"))
    runs.append(project.run("stepwell", "run", f"{name}.py"))
    plain, *results = (json.loads(each.output) for each in runs)
    expect(f"{name}: results", results, [plain, plain, plain + 1])
    return [each.seconds for each in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--python", type=Path, help="of an environment that has all it needs")
    options = parser.parse_args()
    if not harness.is_isolated():
        harness.CACHE.mkdir(parents=True, exist_ok=True)
        if not options.python:
            harness.install("real", REQUIREMENTS)
        harness.restart_isolated(sys.executable)
    python = (options.python or harness.python_of("real")).absolute()
    print(f"{harness.machine()}.")
    print_header("Work", "Plain, seconds", "Cold", "Cached", "Last step edited")
    for name in options.workloads:
        progress(name)
        with harness.scratch() as scratch:
            rounds = [one_round(name, scratch, python) for _ in range(options.repeats)]
        plain, *others = map(median, zip(*rounds, strict=True))
        cells = (f"{each:.2f} ({each / plain:.2f}x)" for each in others)
        print_row([WORKLOADS[name], f"{plain:.2f}", *cells])


if __name__ == "__main__":
    main()
