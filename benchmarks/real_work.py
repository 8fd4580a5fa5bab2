"""Time ordinary ML work as plain Python, in Stepwell and in its peers. See docs/benchmarks.md."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import harness
from harness import SETTLING_SECONDS, Finished, Project, expect, print_header, print_row, progress

SOURCES = harness.WORKLOADS / "real"
REQUIREMENTS = (
    *(str(harness.ROOT), "duckdb", "pandas", "pillow", "pyarrow", "scikit-learn"),
    *("sentence-transformers", "torch", "dvc", "joblib", "metaflow", "sf-hamilton"),
)
WORKLOADS = {
    "imports_on_top": "Four steps, with pandas, scikit-learn and PyTorch imported at the top",
    "imports_in_steps": "The same, imported inside each step",
    "lazy_model": "A map of 20 whose model loads through `functools.cache` in 2 s",
    "shared_array": "A map of 300, given a 200 MB array from an earlier step",
    "small_files": "A map of 2,000, each compressing a small file that it opens by its path",
    "small_images": "One step that decodes 10,000 small images",
    "fine_tune": "Training on 10,000 images for three epochs, with two DataLoader workers",
    "embed_batches": "A map that embeds 1,000 texts in batches of 50, with all-MiniLM-L6-v2",
    "embed_texts": "The same, with an item for each text",
    "grid_search": "A grid search of 18 forests, with two joblib workers",
    "query_files": "DuckDB over 1,000 Parquet files",
}
MODEL, MODELS = "sentence-transformers/all-MiniLM-L6-v2", harness.CACHE / "models"
PHASES = ("cold", "cached", "edited")


def run_stepwell(project: Project, name: str, phase: str) -> Finished:
    return project.run("stepwell", "run", f"{name}.py")


def run_fallback(project: Project, name: str, phase: str) -> Finished:
    if phase == "cold":
        (project.folder / "stepwell.yaml").write_text("observe: python\n")
    return run_stepwell(project, name, phase)


def run_joblib(project: Project, name: str, phase: str) -> Finished:
    return project.run("python", "with_joblib.py", name)


def run_hamilton(project: Project, name: str, phase: str) -> Finished:
    project.env["HAMILTON_AUTOLOAD_EXTENSIONS"] = "0"  # It would import every library it knows.
    project.run("python", "as_peer.py", "hamilton", name)
    return project.run("python", "peer.py")


def run_metaflow(project: Project, name: str, phase: str) -> Finished:
    """It has no cache, so its user says where to resume."""
    project.run("python", "as_peer.py", "metaflow", name)
    start = "end" if phase == "cached" else (project.folder / "last.txt").read_text()
    action = ["run"] if phase == "cold" else ["resume", start]
    done = project.run("python", "peer.py", "--no-pylint", *action)
    done.output = re.findall(r"\] ([\d.]+)$", done.output, re.MULTILINE)[-1]
    return done


def run_dvc(project: Project, name: str, phase: str) -> Finished:
    project.env["DVC_SITE_CACHE_DIR"] = project.env["HOME"]
    if phase == "cold":
        project.run("dvc", "init", "--no-scm")
        project.run("dvc", "config", "core.check_update", "false")
    project.run("python", "as_peer.py", "dvc", name)
    done = project.run("dvc", "repro")
    done.output = (project.folder / "result.json").read_text()
    return done


TOOLS = {
    "stepwell": ("Stepwell", run_stepwell),
    "fallback": ("Stepwell, `observe: python`", run_fallback),
    "joblib": ("joblib", run_joblib),
    "hamilton": ("Hamilton", run_hamilton),
    "metaflow": ("Metaflow", run_metaflow),
    "dvc": ("DVC", run_dvc),
}


def prepared(name: str, scratch: Path, python: Path, data: Path | None = None) -> Project:
    """Make a project with a workload's files, and with its data or the `data` of another."""
    scripts = (name, "plain", "make_data", "with_joblib", "as_peer")
    project = Project(scratch, "real", *(SOURCES / f"{each}.py" for each in scripts))
    project.env["PATH"] = f"{python.parent}:{project.env['PATH']}"
    project.env |= {"HF_HOME": str(MODELS), "HF_HUB_OFFLINE": "1"}
    if data:
        data.rename(project.folder / "data")
    else:
        project.run("python", "make_data.py", name)
        time.sleep(SETTLING_SECONDS)
    return project


def measure(name: str, tools: list[str], repeats: int, scratch: Path, python: Path) -> list[str]:
    """Time the plain script, and each tool's cold run, cached run and run after an edit."""
    project, plain = prepared(name, scratch, python), []
    times: dict[str, list[list[float]]] = {tool: [] for tool in tools}
    for _ in range(repeats):
        plain.append(project.run("python", "plain.py", name))
        result = json.loads(plain[-1].output)
        for tool in tools:
            project = prepared(name, scratch, python, project.folder / "data")
            source, runs = project.folder / f"{name}.py", []
            original = source.read_text()
            for phase in PHASES:
                if phase == "edited":
                    # Python's own cache would miss an edit of the same size in the same second.
                    source.write_text(original.replace(" + 0\n", " + 1 * 1\n"))
                runs.append(TOOLS[tool][1](project, name, phase))
            source.write_text(original)
            results = [json.loads(each.output) for each in runs]
            expect(f"{name} in {tool}: results", results, [result, result, result + 1])
            times[tool].append([each.seconds for each in runs])
        project = prepared(name, scratch, python, project.folder / "data")
    seconds = median(each.seconds for each in plain)
    medians = ([median(phase) for phase in zip(*times[tool], strict=True)] for tool in tools)
    cells = (" / ".join(f"{each:.2f}" for each in found) for found in medians)
    return [WORKLOADS[name], f"{seconds:.2f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["stepwell"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--python", type=Path, help="of an environment that has all it needs")
    options = parser.parse_args()
    python = (options.python or harness.python_of("real")).absolute()
    if not harness.is_isolated():
        harness.CACHE.mkdir(parents=True, exist_ok=True)
        if not options.python:
            harness.install("real", REQUIREMENTS)
        if any("embed" in name for name in options.workloads) and not MODELS.exists():
            code = f"import sentence_transformers as s; s.SentenceTransformer({MODEL!r})"
            subprocess.run(
                [python, "-c", code], env=os.environ | {"HF_HOME": str(MODELS)}, check=True
            )
        harness.restart_isolated(sys.executable)
    print(f"{harness.machine()}. Seconds, cold / cached / with the last step edited.")
    print_header("Work", "Plain script", *(TOOLS[tool][0] for tool in options.tools))
    for name in options.workloads:
        progress(name)
        with harness.scratch() as scratch:
            print_row(measure(name, options.tools, options.repeats, scratch, python))


if __name__ == "__main__":
    main()
