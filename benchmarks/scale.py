"""Measure Stepwell on large maps, stores and data, and the cost of watching.

See docs/benchmarks.md.
"""

import argparse
import json
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
from accesses import accesses
from harness import SETTLING_SECONDS, Finished, Project, expect, print_header, print_row, verdict

sys.path.insert(0, str(harness.ROOT / "tests"))

from servers.processes import Minio
from servers.proxy import Proxy, Request

ENVIRONMENT = "stepwell-scale"
REQUIREMENTS = (str(harness.ROOT), "ipykernel", "numpy", "pandas", "pillow", "scikit-learn")

Row = tuple[str, str, str, bool | None]  # figure, measured, target, whether it is met


@dataclass
class Bench:
    scratch: Path
    repeats: int
    divisor: int

    def project(self, workload: str) -> Project:
        return Project(self.scratch, ENVIRONMENT, harness.WORKLOADS / "scale" / workload)

    def size(self, full: int) -> int:
        return full // self.divisor


def run(project: Project, target: str, *options: str, **params: object) -> tuple[Finished, dict]:
    pairs = [f"-p{name}={value}" for name, value in params.items()]
    done = project.run("stepwell", "run", target, "--json", *pairs, *options)
    return done, json.loads(done.output)


def statuses(report: dict) -> list[str]:
    return [step["status"] for step in report["steps"]]


def run_map(project: Project, size: int, status: str, *options: str) -> Finished:
    done, report = run(project, "squares.py", *options, size=size)
    expect("the map's result", report["result"], sum(number**2 for number in range(size)))
    expect("the steps", statuses(report), [status, status])
    expect(f"items {status}", report["steps"][0]["items"][status], size)
    return done


def large_map(bench: Bench) -> Iterator[Row]:
    def cold_and_cached(size: int) -> list[Finished]:
        project = bench.project("squares.py")
        return [run_map(project, size, status) for status in ("ran", "reused")]

    few, many = bench.size(10_000), bench.size(100_000)
    smalls = [cold_and_cached(few) for _ in range(min(bench.repeats, 3))]
    for index, large in enumerate(cold_and_cached(many)):
        figure = f"Map of {many:,}, {('cold', 'cached')[index]}"
        small = median(pair[index].seconds for pair in smalls)
        ratio = large.seconds / small
        measured = f"{large.seconds:.1f} s against {small:.2f} s: {ratio:.1f}x"
        yield f"{figure}, against {few:,}", measured, "at most 12x", ratio <= 12
        peak = large.peak_bytes / 1e6
        yield f"{figure}: the driver's peak memory", f"{peak:.0f} MB", "under 500 MB", peak < 500


def largest_map(bench: Bench) -> Iterator[Row]:
    project, size = bench.project("squares.py"), bench.size(1_000_000)
    for title, status in (("cold", "ran"), ("cached", "reused")):
        done = run_map(project, size, status)
        measured = f"{done.seconds:.0f} s, with {done.peak_bytes / 1e9:.1f} GB in the driver"
        yield f"Map of {size:,}, {title}", measured, "", None


def large_project(bench: Bench) -> Iterator[Row]:
    project, count = bench.project("functions.py"), bench.size(30_000)
    project.run("python", "functions.py", str(count))
    time.sleep(SETTLING_SECONDS)
    source = project.folder / "generated.py"
    for title, most in (("the first time", 5), ("unchanged", 1), ("after an edit", 1)):
        if title == "after an edit":
            source.write_text(source.read_text().replace("return 0", "return 1"))
        done, report = run(project, "generated.py")
        expect("the last step", statuses(report)[-1], "reused" if title == "unchanged" else "ran")
        figure, is_met = f"A run that reaches {count:,} functions, {title}", done.seconds < most
        yield figure, f"{done.seconds:.1f} s", f"under {most} s", is_met


def notebook(bench: Bench) -> Iterator[Row]:
    project = bench.project("notebook.py")
    plain, cold, cached, edited = json.loads(project.run("python", "notebook.py").output)
    figure = "`sw.run` in a notebook with pandas and scikit-learn: cold, cached, edited"
    yield figure, f"{cold:.2f}, {cached:.2f}, {edited:.2f} s against {plain:.2f} s", "", None


def copy_run(project: Project, copies: int) -> str:
    """Copy the only run's journal to earlier times, under new ids. Gives the oldest one's id."""
    from msgspec.structs import replace

    from stepwell.model.records import RunRecord
    from stepwell.store.format import dump_checked, load_checked

    [original] = (project.folder / ".stepwell/_store/journals").iterdir()
    record = load_checked((original / "run.json").read_bytes(), RunRecord)
    for number in range(1, copies + 1):
        copy = replace(record, id=f"{number:012x}", started=float(int(record.started) - number))
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(copy.started))
        folder = shutil.copytree(original, original.with_name(f"{stamp}.000000Z-{copy.id}"))
        (folder / "run.json").write_bytes(dump_checked(copy))
    return copy.id


def past_runs(bench: Bench) -> Iterator[Row]:
    # The small store has enough runs to fill the list, so that both print as much.
    counts = (50, max(50, bench.size(10_000)))
    projects = [bench.project("squares.py") for _ in counts]
    for project, count in zip(projects, counts, strict=True):
        run_map(project, 3, "ran")
        shown = project.run("stepwell", "show", copy_run(project, count - 1), "--json")
        expect("the oldest copy's steps", statuses(json.loads(shown.output)), ["ran", "ran"])
        listed = project.run("stepwell", "runs", "--json", "--limit", "0")
        expect("runs in the store", len(json.loads(listed.output)), count)
    commands: dict[str, Callable[[Project], Finished]] = {
        "`runs`": lambda project: project.run("stepwell", "runs"),
        "A cached run": lambda project: run_map(project, 3, "reused"),
        "A run that executes": lambda project: run_map(project, 3, "ran", "--no-cache"),
    }
    for title, command in commands.items():
        turns = [[command(p).seconds for p in projects] for _ in range(9 * bench.repeats)]
        few, many = map(median, zip(*turns, strict=True))
        figure = f"{title}, with {counts[1]:,} past runs against {counts[0]}"
        measured = f"{many:.3f} s against {few:.3f} s: {many / few - 1:+.0%}"
        yield figure, measured, "at most +20%", many <= 1.2 * few


def unread_data(bench: Bench) -> Iterator[Row]:
    project, size = bench.project("unread.py"), bench.size(5 * 10**9)
    data = project.folder / "input.bin"
    with data.open("wb") as file:
        file.seek(size - 1)
        file.write(b"\7")

    def accesses_of(path: Path, executed: list[str], *options: str, factor: int = 1) -> set[str]:
        with accesses(path) as seen:
            _, report = run(project, "unread.py", *options, factor=factor)
        expect("the result", report["result"], 14_000_000 * factor)
        ran = sorted(step["id"] for step in report["steps"] if step["status"] == "ran")
        expect("steps that ran", ran, executed)
        return seen

    def row(figure: str, seen: set[str]) -> Row:
        return figure, " and ".join(sorted(seen)) or "never opened", "no byte read", not seen

    # Runs that must read the files show that the kernel's reports can be relied on.
    seen = accesses_of(data, ["declared", "spread", "times", "total", "undeclared"])
    expect("a cold run reads the input", "read" in seen, True)
    yield row(f"An unchanged {size / 1e9:g} GB input in a cached run", accesses_of(data, []))
    objects = (project.folder / ".stepwell/_store/objects").glob("*/*")
    [array] = (path for path in objects if 8_000_000 <= path.stat().st_size < 8_001_000)
    yield row("An 8 MB value in a cached run", accesses_of(array, []))
    yield row("The same, when only a later step runs", accesses_of(array, ["times"], factor=2))
    seen = accesses_of(array, ["total"], "--refresh", "total")
    expect("a step that takes the value opens it", "opened" in seen, True)


def large_array(bench: Bench) -> Iterator[Row]:
    length = bench.size(10**9) // 8
    total, turns = length * (length - 1) // 2, []
    for _ in range(min(bench.repeats, 3)):
        project = bench.project("handover.py")
        plain = json.loads(project.run("python", "handover.py", str(length)).output)
        _, report = run(project, "handover.py", length=length)
        expect("the sums", [plain["total"], report["result"]["total"]], [total, total])
        made = report["steps"][0]["metrics"]["made"]
        turns.append((plain["arrived"] - plain["made"], report["result"]["arrived"] - made))
        shutil.rmtree(project.folder)
    plain, passed = map(median, zip(*turns, strict=True))
    figure = f"Passing a {length * 8 / 1e9:g} GB array, against `np.save` and `np.load`"
    measured = f"{passed:.2f} s against {plain:.2f} s: {passed / plain:.2f}x"
    yield figure, measured, "at most 2x", passed <= 2 * plain


@dataclass
class Comparison:
    """The work's own time and the whole process's, as a script and as a step."""

    plain: float
    watched: float
    plain_process: float
    watched_process: float
    told: bool

    def __str__(self) -> str:
        added = self.watched / self.plain - 1
        return f"{self.watched:.2f} s against {self.plain:.2f} s: {added:+.1%}"


def compare(project: Project, work: str, size: int, repeats: int, pick=median) -> Comparison:
    turns, told = [], []
    for _ in range(repeats):
        shutil.rmtree(project.folder / ".stepwell", ignore_errors=True)
        script = project.run("python", "watched.py", work, str(size))
        done, report = run(project, "watched.py", work=work, size=size)
        plain, watched = json.loads(script.output), report["result"]
        expect(f"{work}: the result", watched["value"], plain["value"])
        expect(f"{work}: traced", [plain["traced"], watched["traced"]], [False, True])
        turns.append((plain["seconds"], watched["seconds"], script.seconds, done.seconds))
        told.append("watching_share" in report["steps"][0])
    return Comparison(*map(pick, zip(*turns, strict=True)), told=2 * sum(told) > repeats)


def with_images(bench: Bench) -> tuple[Project, int]:
    project, count = bench.project("watched.py"), bench.size(10_000)
    project.run("python", "watched.py", "draw", str(count))
    return project, count


def watched_fit(bench: Bench) -> Iterator[Row]:
    # The machine's pace varies by more than the target, and only ever adds time.
    times = compare(bench.project("watched.py"), "fit", bench.size(5_000), 3 * bench.repeats, min)
    yield "Watching a scikit-learn fit", str(times), "under +3%", times.watched < 1.03 * times.plain


def watched_calls(bench: Bench) -> Iterator[Row]:
    project, count = with_images(bench)
    calls = {"stat": "`os.stat`", "open": "`os.open`", "native-open": "`open` of compiled code"}
    for call, title in calls.items():
        times = compare(project, call, count, min(bench.repeats, 3))
        added = (times.watched - times.plain) / count * 1e6
        figure = f"Watching one {title}, over {count:,} files"
        yield figure, f"{added:+.0f} µs", "at most +50 µs", added <= 50


def watched_images(bench: Bench) -> Iterator[Row]:
    project, count = with_images(bench)
    for workers in (1, 2):
        times = compare(project, f"decode-{workers}", count, min(bench.repeats, 3))
        figure = f"Watching {count:,} images decoded by a pool of {workers}"
        whole = f"whole process {times.watched_process:.2f} s against {times.plain_process:.2f} s"
        yield figure, f"{times}; {whole}", "", None
        share = 1 - times.plain / times.watched
        measured = f"{share:.0%}, and the run {'says so' if times.told else 'is silent'}"
        yield "Its share of that step", measured, "told if over 10%", times.told or share <= 0.1


class Overlap:
    """Stands in for a proxy's `fault`, and counts the requests that await the server's answer."""

    def __init__(self) -> None:
        self.at_each_start: list[int] = []
        self._waiting: list[Request] = []
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> None:
        with self._lock:
            self._waiting = [other for other in (*self._waiting, request) if not other.status]
            self.at_each_start.append(len(self._waiting))


def bucket_requests(bench: Bench) -> Iterator[Row]:
    project, size, overlap = bench.project("squares.py"), bench.size(1_000), Overlap()
    with Minio(bench.scratch) as server, Proxy(server.port) as proxy:
        server.make_bucket("store")
        project.env |= server.client_env(proxy.url) | {"STEPWELL_STORE": "s3://store/benchmark"}
        run_map(project, size, "ran")
        proxy.requests.clear()
        proxy.fault = overlap
        run_map(project, size, "reused")
    methods = Counter(request.method for request in proxy.requests)
    kinds = ", ".join(f"{count:,} {method}" for method, count in methods.most_common())
    figure = f"Requests of a cached map of {size:,} on MinIO"
    yield figure, f"{methods.total():,}: {kinds}", "", None
    share = sum(waiting > 1 for waiting in overlap.at_each_start) / methods.total()
    measured = f"{share:.0%}, up to {max(overlap.at_each_start)} at once"
    yield "Those that overlap another", measured, "most", share > 0.5


def distant_bucket(bench: Bench) -> Iterator[Row]:
    with Minio(bench.scratch) as server, Proxy(server.port) as proxy:
        server.make_bucket("store")
        proxy.fault = lambda _: time.sleep(0.03)
        for size in (3, bench.size(1_000)):
            project = bench.project("squares.py")
            project.env |= server.client_env(proxy.url) | {"STEPWELL_STORE": f"s3://store/{size}"}
            cold, cached = (run_map(project, size, status).seconds for status in ("ran", "reused"))
            figure = f"Map of {size:,} on MinIO behind 30 ms: cold, cached"
            yield figure, f"{cold:.1f} s, {cached:.1f} s", "", None


def import_time(bench: Bench) -> Iterator[Row]:
    project = bench.project("squares.py")

    def milliseconds(code: str) -> float:
        timed = f"from time import perf_counter as now; t = now(); {code}; print(now() - t)"
        turns = (project.run("python", "-c", timed).output for _ in range(3 * bench.repeats))
        return median(map(float, turns)) * 1e3

    taken = milliseconds("import stepwell")
    yield "`import stepwell`", f"{taken:.0f} ms", "under 50 ms", taken < 50
    taken = milliseconds("from stepwell import File, pipeline, step")
    yield "The same, with the names that a pipeline uses", f"{taken:.0f} ms", "", None


FIGURES = {
    "import": import_time,
    "map": large_map,
    "million": largest_map,
    "project": large_project,
    "notebook": notebook,
    "runs": past_runs,
    "unread": unread_data,
    "array": large_array,
    "fit": watched_fit,
    "calls": watched_calls,
    "images": watched_images,
    "bucket": bucket_requests,
    "delay": distant_bucket,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(FIGURES)}; by default all")
    parser.add_argument("--repeats", type=int, default=5, help="default 5; the slow ones stop at 3")
    parser.add_argument("--small", action="store_true", help="a hundredth of each size, as a trial")
    options = parser.parse_args()
    if unknown := [name for name in options.figures if name not in FIGURES]:
        parser.error(f"there is no figure '{unknown[0]}'; choose from {', '.join(FIGURES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not harness.is_isolated():
        harness.install(ENVIRONMENT, REQUIREMENTS)
        harness.restart_isolated(harness.python_of(ENVIRONMENT))
    print(f"{harness.machine()}.")
    print_header("Figure", "Measured", "Target", "")
    for name in options.figures or FIGURES:
        with harness.scratch() as scratch:
            bench = Bench(scratch, options.repeats, 100 if options.small else 1)
            for *cells, met in FIGURES[name](bench):
                print_row([*cells, "" if met is None or options.small else verdict(met)])


if __name__ == "__main__":
    main()
