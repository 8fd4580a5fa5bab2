"""One pipeline for the fault tests, whose right result is known without any cache."""

import os
import subprocess

PIPELINE = """
    @sw.step
    def source(seed: int) -> bytes:
        executed("source")
        print("x" * 3000)
        (sw.context().output_dir / "note.txt").write_text(f"note {seed}")
        return bytes([seed]) * 1_500_000

    @sw.step
    def item(number: int, data: bytes) -> list:
        executed(f"item {number}")
        time.sleep(0.005)
        return [number * data[-1] + data[len(data) // 2]] * 1200

    @sw.step
    def merge(parts: list, data: bytes, extra: int) -> int:
        executed("merge")
        return sum(map(sum, parts)) + sum(data) + extra

    @sw.pipeline
    def main(seed: int = 1, extra: int = 0, items: int = 6) -> int:
        data = source(seed)
        return merge(item.map(range(items), data=data), data, extra)
"""


def expected(seed=1, extra=0, items=6):
    return sum((number * seed + seed) * 1200 for number in range(items)) + seed * 1_500_000 + extra


def flags(**params):
    return [word for name, value in params.items() for word in ("-p", f"{name}={value}")]


def stored(project, area):
    return sorted(p for p in (project.root / ".stepwell/_store" / area).rglob("*") if p.is_file())


def processes_in(folder):
    """Every process of a local run has the project's root as its working folder."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{pid}/cwd") == str(folder):
                found.append(int(pid))
        except OSError:
            continue
    return found


def mounted(path, options):
    """A small file system, in the mount namespace that the slow tier runs in."""
    path.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def disk_use(folder):
    """Count bytes as `du` does: whole blocks, and each file once however many names it has."""
    found = {status.st_ino: status for status in map(os.lstat, folder.rglob("*"))}
    return sum(status.st_blocks * 512 for status in found.values())
