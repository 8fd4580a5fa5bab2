"""Time Stepwell and other runners on the same work, cold and cached. See docs/benchmarks.md."""

import argparse
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
from harness import Project, expect, print_header, print_row, progress, verdict

SOURCES = harness.WORKLOADS / "peers"
PHASES = ("cold", "cached")
SLOW_REPEATS = 3


@dataclass(frozen=True)
class Workload:
    title: str
    shape: str
    size: int
    tools: tuple[str, ...]

    @property
    def result(self) -> int:
        squares = sum(number * number for number in range(self.size))
        return {"three": 2 * sum(range(self.size)), "fan": squares, "chain": self.size}[self.shape]

    @property
    def executions(self) -> int:
        return {"three": 3, "fan": self.size + 1, "chain": self.size}[self.shape]


class Tool:
    """Its workloads are a script that takes a shape and a size, and prints the result last."""

    def __init__(self, title: str, *requirements: str, package: str = "") -> None:
        self.title, self.name = title, title.lower()
        self.requirements = requirements
        self.package = package or self.name
        self.script = f"with_{self.name}.py"

    def prepare(self, scratch: Path, workload: Workload) -> Project:
        return Project(scratch, self.name, SOURCES / self.script, SOURCES / "tally.py")

    def command(self, workload: Workload, phase: str) -> list[str]:
        return ["python", self.script, workload.shape, str(workload.size)]

    def result(self, project: Project, output: str) -> str:
        return output.splitlines()[-1]


class Stepwell(Tool):
    def command(self, workload, phase):
        return ["stepwell", "run", f"{self.script}:{workload.shape}", "-p", f"size={workload.size}"]


class Prefect(Tool):
    def prepare(self, scratch, workload):
        project = super().prepare(scratch, workload)
        # Making its database is a cost of installing, so only the results start empty.
        project.env["PREFECT_HOME"] = str(scratch / "prefect")
        project.env["PREFECT_LOCAL_STORAGE_PATH"] = str(project.folder / "results")
        project.env["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "300"
        return project


class Metaflow(Tool):
    def prepare(self, scratch, workload):
        return Project(scratch, self.name, SOURCES / self.flow(workload), SOURCES / "tally.py")

    def flow(self, workload: Workload) -> str:
        return f"with_metaflow_{workload.shape}.py"

    def command(self, workload, phase):
        # It has no cache. Resuming at the last step is how it reuses the others.
        action = ["run", "--size", str(workload.size)] if phase == "cold" else ["resume", "end"]
        return ["python", self.flow(workload), "--no-pylint", *action]

    def result(self, project, output):
        return re.findall(r"result: (\d+)", output)[-1]


class Dvc(Tool):
    def prepare(self, scratch, workload):
        project = super().prepare(scratch, workload)
        project.env["DVC_SITE_CACHE_DIR"] = project.env["HOME"]
        stages = (SOURCES / f"with_dvc_{workload.shape}.yaml").read_text()
        (project.folder / "dvc.yaml").write_text(stages)
        numbers = list(range(workload.size))
        (project.folder / "params.yaml").write_text(f"size: {workload.size}\nnumbers: {numbers}\n")
        project.run("dvc", "init", "--no-scm")
        project.run("dvc", "config", "core.check_update", "false")
        return project

    def command(self, workload, phase):
        return ["dvc", "repro"]

    def result(self, project, output):
        return (project.folder / "result.json").read_text()


TOOLS = {
    tool.name: tool
    for tool in (
        Stepwell("Stepwell", str(harness.ROOT), "numpy"),
        Tool("joblib", "joblib", "numpy"),
        Tool("Hamilton", "sf-hamilton", package="sf-hamilton"),
        Tool("Flyte", "flyte>=2"),
        Prefect("Prefect", "prefect>=3"),
        Metaflow("Metaflow", "metaflow"),
        Dvc("DVC", "dvc"),
    )
}
FAST = ("stepwell", "joblib", "hamilton", "flyte")
WORKLOADS = {
    "steps-3": Workload("3 steps", "three", 10, tuple(TOOLS)),
    "map-10": Workload("Map of 10 and merge", "fan", 10, tuple(TOOLS)),
    "map-1000": Workload("Map of 1,000 and merge", "fan", 1_000, FAST),
    "map-10000": Workload("Map of 10,000 and merge", "fan", 10_000, ("stepwell", "joblib")),
    "chain-100": Workload("Chain of 100", "chain", 100, FAST),
}
# A workload, the peers whose fastest counts, and the most that Stepwell may take cold and cached.
TARGETS = (
    ("steps-3", ("joblib",), (1.5, 1)),
    ("map-1000", ("joblib",), (1, 0.75)),
    ("map-10000", ("joblib",), (1, 0.5)),
    ("map-1000", ("hamilton", "flyte"), (0.25, 0.25)),
)

Medians = dict[tuple[str, str, str], float]  # by workload, tool and phase


def cold_then_cached(tool: Tool, workload: Workload, scratch: Path) -> dict[str, float]:
    project = tool.prepare(scratch, workload)
    tally = project.folder / "tally.log"
    tally.touch()
    seconds = {}
    for phase in PHASES:
        done = project.run(*tool.command(workload, phase))
        what = f"{tool.title}, {workload.title}, {phase}"
        expect(f"{what}: result", tool.result(project, done.output), str(workload.result))
        expect(f"{what}: steps executed so far", tally.stat().st_size, workload.executions)
        seconds[phase] = done.seconds
    return seconds


def measure(tools: list[str], workloads: list[str], repeats: int, scratch: Path) -> Medians:
    for tool in tools:
        progress(f"warming up {tool}")
        project = TOOLS[tool].prepare(scratch, WORKLOADS["steps-3"])
        project.run(*TOOLS[tool].command(WORKLOADS["steps-3"], "cold"))
    times = defaultdict(list)
    for name in workloads:
        workload = WORKLOADS[name]
        for repeat in range(repeats):
            progress(f"{name}, round {repeat + 1}")
            # The tools take turns, so that a change in the machine's pace falls on all alike.
            for tool in (tool for tool in tools if tool in workload.tools):
                if repeat >= SLOW_REPEATS and (tool not in FAST or workload.size > 1_000):
                    continue
                for phase, seconds in cold_then_cached(TOOLS[tool], workload, scratch).items():
                    times[name, tool, phase].append(seconds)
    return {key: median(seconds) for key, seconds in times.items()}


def print_times(tools: list[str], workloads: list[str], medians: Medians) -> None:
    def cell(name: str, tool: str) -> str:
        if tool not in WORKLOADS[name].tools:
            return ""
        return " / ".join(f"{medians[name, tool, phase]:.2f}" for phase in PHASES)

    print_header("Seconds, cold / cached", *(TOOLS[tool].title for tool in tools))
    for name in workloads:
        print_row([WORKLOADS[name].title, *(cell(name, tool) for tool in tools)])


def print_targets(medians: Medians) -> None:
    rows = []
    for name, peers, limits in TARGETS:
        if all((name, tool, "cold") in medians for tool in ("stepwell", *peers)):
            titles = " and ".join(TOOLS[peer].title for peer in peers)
            row = [WORKLOADS[name].title, f"the faster of {titles}" if peers[1:] else titles]
            for phase, limit in zip(PHASES, limits, strict=True):
                fastest = min(medians[name, peer, phase] for peer in peers)
                ratio = medians[name, "stepwell", phase] / fastest
                row.append(f"{ratio:.2f}x (at most {limit}x): {verdict(ratio <= limit)}")
            rows.append(row)
    if rows:
        print_header("Work", "Against", "Cold", "Cached")
        for row in rows:
            print_row(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--repeats", type=int, default=5, help=f"default 5; the slow ones stop at {SLOW_REPEATS}"
    )
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not harness.is_isolated():
        for name in options.tools:
            harness.install(name, TOOLS[name].requirements)
        harness.restart_isolated(sys.executable)
    with harness.scratch() as scratch:
        medians = measure(options.tools, options.workloads, options.repeats, scratch)
    tools = [TOOLS[name] for name in options.tools]
    versions = (f"{tool.title} {harness.version_of(tool.name, tool.package)}" for tool in tools)
    print(f"{harness.machine()}.\n{', '.join(versions)}.")
    print_times(options.tools, options.workloads, medians)
    print_targets(medians)


if __name__ == "__main__":
    main()
