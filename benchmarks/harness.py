"""What the benchmarks share: environments, isolation, timed processes and tables."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ROOT / "benchmarks" / "workloads"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepwell-benchmarks"
SETTLING_SECONDS = 2  # Stepwell hashes a file each time while its stamp is younger than this.

_INSIDE = "STEPWELL_BENCHMARK_ISOLATED"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "FLYTE_DISABLE_TELEMETRY": "1",
    "HAMILTON_TELEMETRY_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def python_of(environment: str) -> Path:
    return CACHE / environment / "bin" / "python"


def install(environment: str, requirements: Sequence[str]) -> None:
    """Byte-compiled. The checkout is installed anew each time, and anything else once."""
    python, done = python_of(environment), CACHE / environment / "installed.txt"
    wanted = "\n".join([sys.version, *requirements])
    if not done.exists() or done.read_text() != wanted:
        venv.create(CACHE / environment, clear=True, symlinks=True)
    elif str(ROOT) not in requirements:
        return
    progress(f"installing {environment}")
    if shutil.which("uv"):
        command = ["uv", "pip", "install", "--python", python, "--compile-bytecode"]
        command += ["--reinstall-package", "stepwell"]
    else:
        command = [sys.executable, "-m", "pip", "--python", python, "install"]
    subprocess.run([*command, "--quiet", *requirements], check=True)
    done.write_text(wanted)


def version_of(environment: str, package: str) -> str:
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python_of(environment), "-c", code], text=True).strip()


def is_isolated() -> bool:
    return _INSIDE in os.environ


def restart_isolated(python: str | Path) -> None:
    """The whole script moves into the namespaces, so that making them is no part of any time."""
    script = ROOT / "tests" / "servers" / "isolated.sh"
    os.execve(script, [script, python, *sys.argv], os.environ | {_INSIDE: "1"})


@contextmanager
def scratch() -> Iterator[Path]:
    """Beside the environments, since /tmp may lie in memory."""
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=CACHE) as name:
        yield Path(name)


@dataclass
class Finished:
    seconds: float
    output: str
    peak_bytes: int  # of the largest among the process and the descendants it waited for


class Project:
    """A new folder with copies of some workload files, and a home folder of its own."""

    def __init__(self, parent: Path, environment: str, *files: Path) -> None:
        base = Path(tempfile.mkdtemp(prefix=f"{environment}-", dir=parent))
        self.folder, home = base / "project", base / "home"
        self.folder.mkdir()
        home.mkdir()
        (self.folder / "pyproject.toml").touch()  # marks the project's root
        for file in files:
            shutil.copy(file, self.folder)
        # Nothing is inherited: no logins, and no PYTHONDONTWRITEBYTECODE.
        self.env = _NO_TELEMETRY | {
            "PATH": f"{python_of(environment).parent}:{os.defpath}",
            "HOME": str(home),
            "USER": "benchmark",
            "LANG": "C.UTF-8",
        }

    def run(self, *command: str) -> Finished:
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=self.folder, env=self.env, **streams)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                said = (output.read() + errors.read())[-4000:]
                sys.exit(f"`{' '.join(command)}` exited with {process.returncode}:\n{said}")
            return Finished(seconds, output.read(), usage.ru_maxrss * 1024)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: expected {wanted!r}, found {found!r}")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(titles)
    print("|---" * len(titles) + "|")


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{memory / 2**30:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}"
    )
