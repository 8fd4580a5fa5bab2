"""Settings, flags and uncheckable reads decide in a fixed order, and the step is told why."""

import socket

import pytest
from support.reuse_cases import CONFIGS

STEPS = """
    from datetime import date

    def made(name, unsure=False, **options):
        @sw.step(name=name, **options)
        def step(name):
            executed(name)
            return [time.perf_counter_ns(), unsure and date.today().year]
        return step(name)

    @sw.pipeline
    def main():
        return {
            "plain": made("plain"),
            "off": made("off", cache=False, max_age="1h"),
            "zero": made("zero", cache=True, max_age="P0D"),
            "young": made("young", unsure=True, max_age="1h"),
            "old": made("old", cache=True, max_age="PT0.001S"),
            "accepted": made("accepted", unsure=True, cache=True),
            "unsure": made("unsure", unsure=True),
        }
"""
ALWAYS = {
    "off": ("setting", "cache=False"),
    "zero": ("setting", "max_age=0"),
    "old": ("expired", "max_age=1ms"),
    "unsure": ("uncheckable", "date.today"),
}


@pytest.fixture(params=CONFIGS)
def project(project, request):
    project.write("stepwell.yaml", request.param)
    return project


def ran(project, report):
    """Return the first reason of each step that ran."""
    reasons = {n: report.reasons(n)[0] for n, status in report.statuses.items() if status == "ran"}
    assert project.executions() == dict.fromkeys(reasons, 1)
    return reasons


@pytest.mark.slow
def test_settings_apply_strongest_first(project):
    project.pipeline(STEPS)
    first = project.run()
    assert len(ran(project, first)) == 7
    (note,) = [line for line in first.stderr.splitlines() if line.startswith("note:")]
    assert all(word in note for word in ("unsure", "date.today", "parameter", "cache=True"))

    refreshed = project.run("--refresh", "young")
    assert ran(project, refreshed) == ALWAYS | {"young": ("setting", "--refresh")}
    assert refreshed["result"]["plain"] == first["result"]["plain"]

    forced = project.run("--no-cache")
    overridden = dict.fromkeys(first.statuses.keys() - {"off", "zero"}, ("setting", "--no-cache"))
    assert ran(project, forced) == ALWAYS | overridden

    # What --no-cache stored has replaced the first results, and cache=True can use an earlier one.
    project.edit("pipeline.py", '"unsure", unsure=True', '"unsure", unsure=True, cache=True')
    last = project.run()
    assert ran(project, last).keys() == {"off", "zero", "old"}
    for name in ("plain", "young", "accepted", "unsure"):
        assert last["result"][name] == forced["result"][name] != first["result"][name]


def test_reads_of_the_run_and_connections(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        project.pipeline(f"""
            import socket

            @sw.step
            def fact(name):
                executed(name)
                return getattr(sw.context(), name)

            @sw.step
            def query():
                executed("query")
                socket.create_connection({address}).close()

            @sw.pipeline
            def main(suffix: str = ""):
                query()
                names = ["run_id", "step_id", "experiment", "output_url", "attempt"]
                return [fact.options(name=name + suffix)(name) for name in names]
        """)
        assert "it connects to 127.0.0.1" in project.run().stderr
        project.executions()
        always = {
            "query": ("uncheckable", f"127.0.0.1:{address[1]}"),
            "run_id": ("context", "run_id"),
            "output_url": ("context", "output_url"),
        }
        report = project.run("--experiment", "other")
        assert ran(project, report) == always | {"experiment": ("context", "experiment")}
        assert report["result"][:3] == [report["id"], "step_id", "other"]
        report = project.run("-p", "suffix=-b")
        assert project.executions().keys() == {*always, "step_id"}
        assert report.reasons("step_id-b") == [("context", "step_id")]
        assert report["result"][1:3] == ["step_id-b", "main"]
