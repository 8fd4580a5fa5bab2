"""Seeded faults at any moment, with every result checked against the known right one."""

import json
import os
import random
import signal
import subprocess
import threading
import time
from contextlib import closing, suppress

import pytest
from support.faulty import PIPELINE, expected, flags, mounted, processes_in
from support.projects import wait_until

from stepwell.store.store import Store

needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")


def finished_items(project):
    """The items whose results are in the store."""
    records = (project.root / ".stepwell/_store/results").glob("*/[0-9a-f]*")
    results = [json.loads(path.read_text())["record"] for path in records]
    return {f"item {r['inputs']['number'][1]}" for r in results if r["step_id"] == "item"}


@needs_proc
@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize("rounds", [100, pytest.param(200, marks=pytest.mark.long)])
def test_kill_9_at_any_moment(project, rounds):
    project.pipeline(PIPELINE)
    rng, store = random.Random(rounds), project.root / ".stepwell"
    started = time.monotonic()
    right = project.run("--no-cache", "--store", "uncached")["result"]
    span, statuses = time.monotonic() - started, set()
    for number in range(rounds):
        subprocess.run(["rm", "-rf", store], check=True)
        with project.start("run", "pipeline.py", "--json") as driver:
            wait_until(lambda: store.exists() or driver.poll() is not None)
            time.sleep(rng.uniform(0, span * 0.6))
            victims = [driver.pid] if number % 2 == 0 else processes_in(project.root)
            with suppress(ProcessLookupError, IndexError):
                os.kill(rng.choice(victims), signal.SIGKILL)
            output, _ = driver.communicate()
        wait_until(lambda: not processes_in(project.root))
        if driver.returncode == 0:
            assert json.loads(output)["result"] == right
        kept = finished_items(project)
        project.executions()
        with closing(Store(str(store), project.root, create=False)) as opened:
            runs = [run.status for run in opened.journals.newest_first()]
        statuses.update(runs)
        report = project.json("resume") if runs else project.run()
        assert report["result"] == right == expected()
        assert not kept & project.executions().keys()
        assert number % 10 or project.json("verify")["ok"]
    assert "running" not in statuses
    assert {"interrupted", "failed"} <= statuses


@needs_proc
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_and_ends_every_process(project, number):
    project.pipeline("""
        import subprocess

        @sw.step
        def stubborn():
            subprocess.Popen("setsid sleep 600 & touch started; sleep 600", shell=True).wait()

        @sw.pipeline
        def main():
            stubborn()
    """)
    with project.start("run", "pipeline.py", "--json") as driver:
        wait_until((project.root / "started").exists)
        driver.send_signal(number)
        output, _ = driver.communicate()
    assert (driver.returncode, json.loads(output)["status"]) == (130, "cancelled")
    assert processes_in(project.root) == []


def eight_runs_beside_gc(project):
    project.pipeline(PIPELINE)
    project.run(*flags(seed=1))
    done, faults = threading.Event(), []

    def collect():
        while not done.is_set():
            try:
                project.cli("gc", "--older-than", "0s", "--keep-label", "keep")
            except AssertionError as fault:
                faults.append(fault)

    collector = threading.Thread(target=collect)
    collector.start()
    try:
        cases = [(1 + number % 2, number) for number in range(8)]
        words = "run", "pipeline.py", "--json", "--label", "keep=yes"
        drivers = [project.start(*words, *flags(seed=seed, extra=extra)) for seed, extra in cases]
        outputs = [driver.communicate() for driver in drivers]
    finally:
        done.set()
        collector.join()
    assert faults == []
    for case, (output, errors) in zip(cases, outputs, strict=True):
        assert json.loads(output)["result"] == expected(*case), errors
    project.cli("gc")
    assert project.json("verify")["runs"] == 8


@pytest.mark.slow
def test_eight_runs_beside_gc_on_a_folder(project):
    eight_runs_beside_gc(project)


def test_eight_runs_beside_gc_on_a_bucket(bucket, project):
    project.env |= bucket.env | {"STEPWELL_STORE": bucket.url}
    eight_runs_beside_gc(project)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["error", "reset", "stall"])
def test_a_bucket_that_fails_one_request_in_ten(s3_bucket, project, fault):
    project.env |= s3_bucket.env | {"STEPWELL_STORE": s3_bucket.url}
    project.pipeline(PIPELINE)
    s3_bucket.proxy.fail_every(10, fault)
    assert project.run(*flags(items=2))["result"] == expected(items=2)
    assert set(project.executions().values()) == {1}
    s3_bucket.proxy.fault = lambda request: None
    assert project.json("verify")["ok"]


@pytest.mark.slow
def test_a_full_or_read_only_store_is_a_clear_error_and_loses_nothing(project):
    project.pipeline(PIPELINE)
    store = project.root / ".stepwell"
    mounted(store, "size=4m")

    def remount(options):
        subprocess.run(["mount", "-o", f"remount,{options}", store], check=True)

    try:
        project.run()
        used = sum(-(-path.stat().st_size // 4096) for path in store.rglob("*") if path.is_file())
        for spare in (0, 1, 2, 4, 8, 100, 372, 376, 380, 390):
            disk = os.statvfs(store)
            remount(f"nr_blocks={max(used + spare, disk.f_blocks - disk.f_bfree)}")
            with project.start("run", "pipeline.py", *flags(seed=2)) as driver:
                _, errors = driver.communicate()
            assert driver.returncode in (1, 2) and "No space left" in errors, errors
            assert "stepwell/src" not in errors and "site-packages" not in errors
        remount("ro")
        assert "Read-only file system" in project.cli("run", "pipeline.py", code=2).stderr
        assert project.json("plan", "pipeline.py")["steps"][0]["status"] == "reused"
        remount("rw,size=64m")
        assert project.json("verify")["ok"]
        assert set(project.run().statuses.values()) == {"reused"}
        assert project.run(*flags(seed=2))["result"] == expected(2)
    finally:
        subprocess.run(["umount", store], check=True)
