"""Time a listing of 10 blobs among 100,000 against one of 10 among 10, on MinIO and Azurite.

tests/servers/install.sh
tests/servers/isolated.sh .venv/bin/python benchmarks/listing.py [BLOBS]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from servers.filling import clone_in_azurite
from servers.processes import SERVERS, Azurite, Server
from servers.proxy import Proxy

from stepwell.filesystems.patterns import Pattern
from stepwell.filesystems.remote import Remote

CASES = {
    "wanted/*": [f"wanted/part-{number}" for number in range(10)],
    "bulk/part-00050*": [f"bulk/part-00050{number}" for number in range(10)],
}
PIPELINE = """
import stepwell as sw

@sw.step
def size(file): return len(file.read_bytes())

@sw.step
def total(sizes): return sum(sizes)

@sw.pipeline
def main(where: str): return total(size.map(sw.files(where)))
"""


@contextmanager
def server_with(kind: type[Server], keys: list[str]) -> Iterator[Server]:
    """Uploads one blob and clones it in the stopped server's files, which is far quicker."""
    with tempfile.TemporaryDirectory() as name:
        with kind(Path(name)) as server:
            server.make_bucket("data")
            server.request("PUT", f"data/{keys[0]}", b"x")
        (clone_in_azurite if kind is Azurite else clone_in_minio)(Path(name), keys)
        with kind(Path(name)) as server:
            assert server.keys("data") == sorted(keys)
            yield server


def clone_in_minio(folder: Path, keys: list[str]) -> None:
    bucket = folder / "data/data"
    small_object = (bucket / keys[0] / "xl.meta").read_bytes()
    for key in keys[1:]:
        (bucket / key).mkdir(parents=True)
        (bucket / key / "xl.meta").write_bytes(small_object)


def list_once(server: Server, port: int, glob: str) -> None:
    os.environ.update(server.client_env(f"http://127.0.0.1:{port}"))
    root = f"{server.scheme}://data"
    files = Remote().list(Pattern(f"{root}/{glob}"))
    assert [file.url for file in files] == [f"{root}/{key}" for key in CASES[glob]]


def run_pipeline(server: Server, glob: str) -> None:
    """A whole `stepwell run` on an empty store, which also downloads each blob."""
    where = f"where={server.scheme}://data/{glob}"
    command = [sys.executable, "-m", "stepwell", "run", "pipeline.py", "--store=store", "-p", where]
    env = os.environ | server.client_env(f"http://127.0.0.1:{server.port}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pipeline.py").write_text(PIPELINE)
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.stdout == "10\n", done.stderr


def compare(small: Callable[[], None], large: Callable[[], None], rounds: int) -> str:
    """Medians of turns taken alternately, after one turn each to warm up."""
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds + 1):
        for times, work in zip(seconds, (small, large), strict=True):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
    few, many = (median(times[1:]) * 1000 for times in seconds)
    return f"{few:.1f} ms, {many:.1f} ms: {many / few:.2f}x"


def main(blobs: int = 100_000) -> None:
    keys = [*CASES["wanted/*"], *(f"bulk/part-{number:06}" for number in range(blobs - 10))]
    for name, kind in SERVERS.items():
        with server_with(kind, keys) as large:
            for glob, matches in CASES.items():
                with Proxy(large.port) as proxy:
                    list_once(large, proxy.server_port, glob)
                print(f"{name} {glob}, among 10 and among {blobs:,}")
                print(f"  {len(proxy.requests)} request, {proxy.keys_returned} keys returned")
                with server_with(kind, matches) as small:
                    listings = [partial(list_once, s, s.port, glob) for s in (small, large)]
                    print("  listing alone:", compare(*listings, rounds=31), flush=True)
                    runs = [partial(run_pipeline, s, glob) for s in (small, large)]
                    print("  whole run:", compare(*runs, rounds=15), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
