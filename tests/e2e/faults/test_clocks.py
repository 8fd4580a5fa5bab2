"""A machine whose clock was far ahead has written to the store."""

import sys
from textwrap import dedent

AHEAD = """
    import sys, time
    now = time.time
    time.time = lambda: now() + 3e8
    from stepwell.store import liveness
    liveness._machine = lambda: "another"
    from stepwell.cli.main import main
    main()
"""


def test_what_is_dated_in_the_future_is_neither_fresh_nor_latest_nor_alive(project):
    project.pipeline("""
        @sw.step(max_age="1h")
        def fetch(): return 1

        @sw.pipeline
        def main(): return fetch()
    """)
    project.call(sys.executable, "-c", dedent(AHEAD), "run", "pipeline.py")
    project.pipeline(
        """
        @sw.step
        def train(driver): os.kill(driver, 9)

        @sw.pipeline
        def main(): train(os.getpid())
    """,
        "killed.py",
    )
    project.call(sys.executable, "-c", dedent(AHEAD), "run", "killed.py", code=-9)
    report = project.run()
    assert "dated in the future" in report.step("fetch")["reasons"][0]["message"]
    latest, killed, early = project.json("runs")
    assert (latest["id"], killed["status"]) == (report["id"], "interrupted")
    aged = project.json("gc", "--older-than", "1d", "--max-size", "1GB")
    assert (aged["runs"], aged["ahead"]) == ([], sorted([killed["id"], early["id"]]))
    assert project.json("gc", "--max-size", f"{aged['size'] - 1}B")["runs"] == [early["id"]]
