"""A library that steps import in their bodies is loaded once a run, with no other result."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its tasks")


def install(project, name, code=""):
    """Put a library outside the project. It notes each import of itself in a log."""
    folder = project.root.parent / "site-packages"
    note = f"open({str(project.root / 'executions.log')!r}, 'a').write('import {name}\\n')\n"
    project.write(f"../site-packages/{name}.py", note + code)
    project.write(f"../site-packages/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1")
    project.write(f"../site-packages/{name}-1.dist-info/RECORD", f"{name}.py,,")
    project.env["PYTHONPATH"] = str(folder)


def two_steps(project, first, second):
    project.pipeline(f"""
        @sw.step
        def first():
            {first}

        @sw.step
        def second(earlier):
            {second}

        @sw.pipeline
        def main():
            return second(first())
    """)


def test_steps_items_and_modules_of_the_project_share_one_import(project):
    install(project, "heavy", "print('heavy is loading')\nstate = []")
    project.write("helpers.py", '"""Helpers."""\nimport os\nfrom heavy import state')
    project.pipeline("""
        @sw.step
        def item(number):
            import heavy
            heavy.state.append(number)
            return len(heavy.state)

        @sw.step
        def total(sizes):
            from helpers import state
            return sizes, len(state)

        @sw.pipeline
        def main():
            return total(item.map(range(4)))
    """)
    report = project.run()
    assert report["result"] == [[1] * 4, 0]
    assert project.executions() == {"import heavy": 1}
    assert project.cli("logs", report["id"], "item").stdout.count("heavy is loading") == 1


@pytest.mark.parametrize("reader", ["python", "native"])
def test_what_the_import_read_counts_for_each_step_that_uses_the_library(project, reader):
    native = """
import ctypes
libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(1)
libc.read(libc.open(b"heavy.ini", 0), buffer, 1)
SETTING = buffer.raw.decode()
"""
    install(
        project, "heavy", native if reader == "native" else "SETTING = open('heavy.ini').read()"
    )
    two_steps(project, "import heavy; return 0", "import heavy; return heavy.SETTING")
    project.write("heavy.ini", "a")
    assert project.run()["result"] == "a"
    assert set(project.run().statuses.values()) == {"reused"}
    project.write("heavy.ini", "b")
    assert project.run()["result"] == "b"


@pytest.mark.parametrize(
    "preparation",
    ["os.environ['MODE'] = 'own'", "Path('mode.txt').write_text('own')", "import patcher"],
)
def test_a_step_that_prepares_an_import_gets_its_own(project, preparation):
    code = """
import os, sys
is_own = "MODE" in os.environ or os.path.exists("mode.txt") or "patcher" in sys.modules
"""
    install(project, "heavy", code)
    install(project, "patcher")
    second = f"{preparation}; import heavy; return earlier, heavy.is_own"
    two_steps(project, "import heavy; return heavy.is_own", second)
    assert project.run()["result"] == [False, True]


def test_a_step_does_not_find_a_library_that_only_another_imports(project):
    install(project, "heavy")
    install(project, "patcher")
    second = "import heavy; return 'patcher' in globals()['sys'].__dict__['modules']"
    two_steps(project, "import heavy, patcher", second)
    assert project.run()["result"] is False


def test_a_library_reads_again_the_settings_that_an_earlier_step_has_written(project):
    install(project, "heavy", "import os\nis_set = os.path.exists('heavy.ini')")
    two_steps(
        project, "import heavy; Path('heavy.ini').touch()", "import heavy; return heavy.is_set"
    )
    assert project.run()["result"] is True


@pytest.mark.parametrize(
    "code",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "import random; random.seed(3)",
    ],
)
def test_a_library_that_a_fork_would_not_keep_whole_is_imported_by_each_step(project, code):
    install(project, "heavy", code)
    two_steps(project, "import heavy", "import heavy")
    project.run()
    assert project.executions() == {"import heavy": 3}


@pytest.mark.parametrize(
    ("code", "said"),
    [("raise OSError('no licence')", "no licence"), ("import time; time.sleep(60)", "time")],
)
def test_an_import_that_fails_or_hangs_fails_its_step(project, code, said):
    install(project, "heavy", code)
    two_steps(project, "import heavy", "pass")
    project.edit("pipeline.py", "@sw.step\ndef first", "@sw.step(timeout=0.5)\ndef first")
    report = project.run(code=1)
    assert said in report.step("first")["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["first", "plot"])
def test_a_known_library_reads_the_settings_that_a_step_has_written(project, writer):
    project.pipeline(f"""
        def prepare(name):
            if name == {writer!r}:
                Path("matplotlibrc").write_text("figure.dpi: 42")

        @sw.step
        def zero():
            import matplotlib

        @sw.step
        def first(_):
            prepare("first")

        @sw.step
        def plot(_):
            {'prepare("plot")' if writer == "plot" else ""}
            import matplotlib
            return matplotlib.rcParams["figure.dpi"]

        @sw.pipeline
        def main():
            return plot(first(zero()))
    """)
    assert project.run()["result"] == 42
