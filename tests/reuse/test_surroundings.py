"""What lies around a project counts: what is installed, the command line and the host."""

import hashlib
import os
import sys
from base64 import urlsafe_b64encode

import pytest

ONE_STEP = """
{top}

@sw.step
def work(): return {value}

@sw.pipeline
def main(): return work()

if __name__ == "__main__":
    run = sw.run(main)
    print(run.result, run.steps[0].status)
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's tools")


def install(project, source):
    """Install a library as pip does, with its hash in RECORD."""
    path = project.write("../site-packages/kit.py", source)
    digest = urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode().rstrip("=")
    project.write("../site-packages/kit-1.dist-info/METADATA", "Version: 1")
    record = f"kit.py,sha256={digest},{path.stat().st_size}\n"
    os.utime(path, (1000, 1000))
    os.utime(project.write("../site-packages/kit-1.dist-info/RECORD", record), (2000, 2000))
    project.env.update(PYTHONPATH=str(path.parent), PYTHONDONTWRITEBYTECODE="1")
    return path


def script(project, *arguments, **options):
    return project.call(sys.executable, "pipeline.py", *arguments, **options).stdout.split()


def test_an_edit_to_an_installed_library_counts_and_a_new_time_does_not(project):
    path = install(project, "VALUE = 1")
    project.pipeline(ONE_STEP.format(top="import kit", value="kit.VALUE"))
    project.run()
    path.touch()
    assert project.run().statuses == {"work": "reused"}
    path.write_text("VALUE = 2")
    edited = project.run()
    assert (edited["result"], edited.reasons("work")) == (2, [("library", "kit")])
    path.write_text("VALUE = 1")
    assert project.run().statuses == {"work": "reused"}


def test_what_a_library_read_before_a_script_imported_stepwell(project):
    install(project, "import os\nVALUE = open('kit.ini').read() + os.getenv('KIT', '')")
    project.write("kit.ini", "a")
    project.pipeline(ONE_STEP.format(top="import kit", value="kit.VALUE"))
    assert [script(project), script(project)] == [["a", "ran"], ["a", "reused"]]
    project.write("kit.ini", "b")
    assert script(project) == ["b", "ran"]
    assert script(project, env={"KIT": "c"}) == ["bc", "ran"]


def test_a_folder_that_a_library_makes_on_its_first_import_is_no_read(project):
    install(project, "import os\nos.path.isdir('../.kit') or os.mkdir('../.kit')\nVALUE = 1")
    project.pipeline(ONE_STEP.format(top="import kit", value="kit.VALUE"))
    assert [project.run().statuses["work"] for _ in range(2)] == ["ran", "reused"]


def test_a_library_that_fails_to_import_by_itself_is_uncheckable(project):
    install(project, "import builtins\nVALUE = builtins.PREPARED")
    top = "import builtins\nbuiltins.PREPARED = 1\nimport kit"
    project.pipeline(ONE_STEP.format(top=top, value="kit.VALUE"))
    assert [script(project), script(project)] == [["1", "ran"]] * 2


def test_the_command_line_counts_for_a_step_that_parses_it(project):
    value = "argparse.ArgumentParser().parse_known_args()[1][0]"
    project.pipeline(ONE_STEP.format(top="import argparse", value=value))
    runs = [script(project, each) for each in "121"]
    assert runs == [["1", "ran"], ["2", "ran"], ["1", "reused"]]


@pytest.mark.parametrize(
    "value", ["socket.gethostname()", "platform.node()", "os.uname().nodename"]
)
def test_the_hosts_name_is_a_read(project, value):
    project.pipeline(ONE_STEP.format(top="import platform, socket", value=value))
    project.run()
    assert project.run().statuses == {"work": "reused"}
    other = """
        import os
        real = os.uname()
        os.uname = lambda: os.uname_result([real[0], "elsewhere", *real[2:]])
    """
    elsewhere = {
        "PYTHONPATH": str(project.write("../site-packages/sitecustomize.py", other).parent)
    }
    planned = project.json("plan", "pipeline.py", env=elsewhere)["steps"][0]
    assert [reason["kind"] for reason in planned["reasons"]] == ["host"]


@pytest.mark.parametrize(
    "source",
    [
        "def plugins(): return NAMES\nNAMES = [each.name for each in entry_points(group='kit')]",
        "def plugins(): return [each.name for each in entry_points(group='kit')]",
        "def plugins(): return [each.name for each in entry_points().select(group='kit')]",
        "def plugins(): return [e.name for d in distributions() for e in d.entry_points"
        " if e.group == 'kit']",
        "try: import extra; NAMES = ['extra']\nexcept ImportError: NAMES = []\n"
        "def plugins(): return NAMES",
    ],
)
@pytest.mark.slow
def test_installing_a_plugin_of_a_library_counts(project, source):
    install(project, "from importlib.metadata import distributions, entry_points\n" + source)
    project.pipeline(ONE_STEP.format(top="import kit", value="kit.plugins()"))
    project.run()
    assert project.run().statuses == {"work": "reused"}
    project.write("../site-packages/extra.py", "")
    project.write("../site-packages/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1")
    project.write("../site-packages/extra-1.dist-info/entry_points.txt", "[kit]\nextra = extra")
    assert project.run()["result"] == ["extra"]


def test_a_librarys_settings_are_those_of_the_present_user(project):
    install(project, "import os\nVALUE = open(os.path.expanduser('~/.kitrc')).read()")
    project.pipeline(ONE_STEP.format(top="import kit", value="kit.VALUE"))

    def run_as(user, text):
        report = project.run(env={"HOME": str(project.write(f"../{user}/.kitrc", text).parent)})
        return report["result"], report.statuses["work"]

    runs = [run_as("first", "a"), run_as("second", "a"), run_as("third", "b")]
    assert runs == [("a", "ran"), ("a", "reused"), ("b", "ran")]


def build(project, name, source, *flags):
    (project.root / name).unlink(missing_ok=True)
    shared = ["-shared", "-fPIC"] if name.endswith(".so") else []
    project.call("gcc", *shared, "-xc", "-", "-o", name, *flags, input=source)


@linux
@pytest.mark.slow
def test_a_variable_that_the_shared_library_of_a_program_reads(project):
    source = '#include <stdlib.h>\nchar *mode() { return getenv("TOOL_MODE"); }'
    build(project, "libmode.so", source)
    source = "#include <stdio.h>\nchar *mode(); int main() { puts(mode()); }"
    build(project, "tool", source, "-L.", "-lmode", f"-Wl,-rpath,{project.root}")
    value = "subprocess.check_output('./tool', text=True).strip()"
    project.pipeline(ONE_STEP.format(top="import subprocess", value=value))
    runs = [project.run(env={"TOOL_MODE": each}) for each in "aba"]
    assert [each["result"] for each in runs] == list("aba")
    assert runs[2].statuses == {"work": "reused"}


@linux
@pytest.mark.slow
def test_a_shared_library_below_the_one_that_was_loaded(project):
    build(project, "libcore.so", "int core() { return 1; }")
    linked = "-L.", "-lcore", f"-Wl,-rpath,{project.root}"
    build(project, "libbinding.so", "int core(); int call() { return core(); }", *linked)
    top = "import ctypes\nLIBRARY = ctypes.CDLL('./libbinding.so')"
    project.pipeline(ONE_STEP.format(top=top, value="LIBRARY.call()"))
    project.run()
    assert project.run().statuses == {"work": "reused"}
    build(project, "libcore.so", "int core() { return 2; }")
    rebuilt = project.run()
    assert (rebuilt["result"], rebuilt.reasons("work")) == (2, [("file", "libcore.so")])


@pytest.mark.parametrize(
    ("top", "item", "alone"),
    [
        ("", "os.umask(0o077) == 0o077", False),
        ("import json\ndef patch(): json.mark = 1", "hasattr(json, 'mark') or patch()", None),
        ("import re", "(0 in re._cache, re._cache.update({0: 0}))[0]", False),
        ("import kit", "next(kit.COUNTER)", 0),
    ],
)
def test_an_item_leaves_nothing_in_a_library_for_the_next(project, top, item, alone):
    install(project, "import itertools\nCOUNTER = itertools.count()")
    project.pipeline(f"""
{top}

@sw.step
def work(n): return {item}

@sw.pipeline
def main(): return work.map(range(30))
""")
    assert project.run()["result"] == [alone] * 30


def test_a_wheel_that_is_built_again_under_its_version(project):
    install(project, "VALUE = 1")
    project.pipeline(ONE_STEP.format(top="import kit", value="kit.VALUE"))
    project.run()
    install(project, "VALUE = 2")
    assert project.run()["result"] == 2


def test_a_config_that_is_added_to_an_installed_package(project):
    install(project, "")
    source = "def tasks(): return [e.read_text() for e in Path(__file__).parent.rglob('*.yaml')]"
    project.write("../site-packages/suite/__init__.py", f"from pathlib import Path\n{source}")
    record = project.write("../site-packages/suite-1.dist-info/RECORD", "suite/__init__.py,,")
    os.utime(record, (2000, 2000))
    project.pipeline(ONE_STEP.format(top="import suite", value="suite.tasks()"))
    assert project.run()["result"] == []
    for text in "ab":
        project.write("../site-packages/suite/own/task.yaml", text)
        assert project.run()["result"] == [text]
    assert project.run().statuses == {"work": "reused"}


def test_a_config_of_another_distribution_in_the_same_package_is_no_edit(project):
    install(project, "")
    for name, file in (("core", "__init__.py"), ("more", "task.yaml")):
        package = project.write(f"../site-packages/suite/{file}", "").parent
        record = project.write(f"../site-packages/{name}-1.dist-info/RECORD", f"suite/{file},,")
        os.utime(record, (2000, 2000))
    os.utime(package, (1000, 1000))
    project.pipeline(ONE_STEP.format(top="import suite", value="suite.__name__"))
    project.run()
    (package / "__pycache__").mkdir()
    assert project.run().statuses == {"work": "reused"}


@linux
def test_the_module_that_pythonpath_picks_for_a_script(project):
    for name in "ab":
        project.write(f"{name}/model.py", f"print('{name}', end='')")
    value = "subprocess.check_output([sys.executable, '-c', 'import model'], text=True)"
    project.pipeline(ONE_STEP.format(top="import subprocess, sys", value=value))
    runs = [project.run(env={"PYTHONPATH": each}) for each in ("a", "b:a", "a:b")]
    assert [each["result"] for each in runs] == list("aba")
    assert runs[2].statuses == {"work": "reused"}


@pytest.mark.parametrize(
    "copy", ["shutil.copy('serve', out)", "tarfile.open(out, 'w').add('serve')"]
)
def test_a_copy_of_a_file_has_its_executable_bit(project, copy):
    path = project.write("serve", "")
    top = f"import shutil, tarfile\ndef pack(out): {copy}"
    project.pipeline(ONE_STEP.format(top=top, value="pack(sw.context().output_dir / 'copy')"))
    project.run()
    path.chmod(0o664)
    assert project.run().statuses == {"work": "reused"}
    path.chmod(0o775)
    assert project.run().reasons("work") == [("file", "serve")]


@pytest.mark.slow
def test_an_attribute_of_a_frame_reaches_the_next_step_and_counts(project):
    project.pipeline("""
        import pandas as pd

        @sw.step
        def make():
            frame = pd.DataFrame({"x": range(100_000)})
            frame.name = "111"
            return frame

        @sw.step
        def name(frame): return frame.name

        @sw.pipeline
        def main(): return name(make())
    """)
    assert project.run()["result"] == "111"
    project.edit("pipeline.py", "111", "222")
    assert project.run()["result"] == "222"


@linux
def test_an_edit_of_the_same_size_reaches_a_step_that_asks_git(project):
    asking = "subprocess.check_output(['git', 'describe', '--always', '--dirty'], text=True)"
    project.pipeline(ONE_STEP.format(top="import subprocess", value=f"'dirty' in {asking}"))
    os.utime(project.write("notes.txt", "1"), (1000, 1000))
    committing = "git -c user.name=a -c user.email=a@example.com commit -qm first"
    project.call("sh", "-ec", f"git init -q; git add notes.txt; {committing}")
    assert [project.run()["result"] for _ in range(2)] == [False, False]
    project.write("notes.txt", "2")
    assert project.run()["result"] is True
