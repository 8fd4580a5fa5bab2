"""Stepwell is light to import, and contacts nobody."""

import sys

import pytest

import stepwell

# Every Python that a command starts, and every fork of one, has this hook.
SPY = """
    import socket, sys

    def is_outward(event, details):
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            return details[0].family != socket.AF_UNIX
        if event == "import":  # the one dependency with a network client of its own
            return details[0] == "obstore"
        return event.startswith(("socket.getaddr", "socket.gethostby", "socket.getname"))

    def note(event, details):
        if is_outward(event, details):
            with open({log!r}, "a") as log:
                print(event, file=log)

    sys.addaudithook(note)
"""


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import stepwell", {"fingerprint", "model"}),
        (
            "from stepwell import File, command, pipeline, step",
            {"authoring", "fingerprint", "model"},
        ),
    ],
)
def test_importing_it_loads_no_library_and_not_the_engine(project, code, needed):
    script = f"import sys; old = {{*sys.modules}}; {code}; print(*{{*sys.modules}} - old)"
    loaded = project.call(sys.executable, "-c", script).stdout.split()
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - sys.stdlib_module_names == {"stepwell"}
    assert not packages & {"asyncio", "http", "logging", "multiprocessing", "sqlite3", "ssl"}
    layers = {name.split(".")[1] for name in loaded if name.startswith("stepwell.")}
    assert layers == needed


def test_each_public_name_loads_by_itself(project):
    """They load on first use, so a cycle would show only for the name that comes first."""
    script = """if True:
        import os, stepwell
        for name in stepwell.__all__:
            if os.fork() == 0:
                getattr(stepwell, name)
                print(name, flush=True)
                os._exit(0)
            os.wait()
    """
    assert project.call(sys.executable, "-c", script).stdout.split() == stepwell.__all__


def test_reports_load_nothing_that_only_a_run_needs(project):
    project.cli("init")
    project.run()
    script = """if True:
        import sys
        from stepwell.cli.main import cli
        for name in "runs show logs".split():
            assert not cli.main([name], standalone_mode=False)
        print(*sys.modules)
    """
    loaded = set(project.call(sys.executable, "-c", script).stdout.splitlines()[-1].split())
    assert "stepwell.store" in loaded
    assert not loaded & {"stepwell.authoring", "stepwell.scheduler", "stepwell.execute"}


def test_nothing_phones_home(project, tmp_path):
    log = tmp_path / "network.log"
    project.write("../spy/sitecustomize.py", SPY.format(log=str(log)))
    project.env["PYTHONPATH"] = str(tmp_path / "spy")
    project.cli("init")
    project.run()
    project.run("-p", "count=6")
    script = """if True:
        from stepwell.cli.main import cli
        for name in "runs show why logs get diff verify gc".split():
            assert not cli.main([name], standalone_mode=False)
    """
    project.call(sys.executable, "-c", script)
    project.cli("plan", "pipeline.py")
    assert not log.exists(), log.read_text()

    # The spy does see into a step.
    project.edit("pipeline.py", "return sum(", "socket.getaddrinfo('127.0.0.1', 1); return sum(")
    project.edit("pipeline.py", "import stepwell", "import socket\nimport stepwell")
    project.run()
    assert log.read_text() == "socket.getaddrinfo\n"
