"""Measure the peak memory of uploading and downloading 1 GiB, on MinIO and Azurite.

tests/servers/install.sh
tests/servers/isolated.sh .venv/bin/python benchmarks/transfer.py
"""

import filecmp
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from servers.processes import SERVERS

CLIENT = """
import pathlib, resource, sys, time
from stepwell.filesystems.bucket import BucketVolume

url, method, file = sys.argv[1:]
started = time.perf_counter()
getattr(BucketVolume(url), method)("large", pathlib.Path(file))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
print(f"{url} {method}: {peak} MiB at the peak, {time.perf_counter() - started:.1f} s")
"""


def main() -> None:
    for kind in SERVERS.values():
        with tempfile.TemporaryDirectory() as name, kind(Path(name)) as server:
            server.make_bucket("data")
            files = {"upload": Path(name, "sent"), "download": Path(name, "received")}
            with files["upload"].open("wb") as sent:
                sent.writelines(os.urandom(1 << 20) for _ in range(1024))
            env = os.environ | server.client_env(f"http://127.0.0.1:{server.port}")
            for method, file in files.items():
                command = [sys.executable, "-c", CLIENT, f"{server.scheme}://data", method, file]
                subprocess.run(command, env=env, check=True)
            assert filecmp.cmp(*files.values(), shallow=False)


if __name__ == "__main__":
    main()
