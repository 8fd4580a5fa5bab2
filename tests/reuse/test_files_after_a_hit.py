"""Files after a hit are as after a run, and no result is stored with another's file."""

import json
import os
import random
import shutil
import stat
import sys

import pytest
from support.projects import Project, wait_until
from support.reuse_cases import CONFIGS

STEPS = """
    import glob, shutil, subprocess, tempfile

    def fill(folder, n):
        for shard in range(n):
            Path(folder, f"{shard}.txt").write_text(f"{shard} of {n}")

    @sw.step
    def clears(n):
        shutil.rmtree("cleared", ignore_errors=True)
        os.makedirs(f"cleared/empty{n}")
        fill("cleared", n)
        return sorted(os.listdir("cleared"))

    @sw.step
    def guards(n):
        if os.path.exists("guarded"):
            shutil.rmtree("guarded")
        os.mkdir("guarded")
        fill("guarded", n)

    @sw.step
    def sweeps(n):
        os.makedirs("swept", exist_ok=True)
        for old in Path("swept").glob("*.txt"):
            old.unlink()
        fill("swept", n)

    @sw.step
    def swaps(n):
        folder = tempfile.mkdtemp(dir=".")
        fill(folder, n)
        shutil.rmtree("swapped", ignore_errors=True)
        shutil.move(folder, "swapped")
        Path("model.tmp").write_text(str(n))
        os.replace("model.tmp", "model.txt")
        shutil.copy("model.txt", "copy.txt")
        Path("latest").unlink(missing_ok=True)
        os.symlink(f"swapped/{n - 1}.txt", "latest")

    @sw.step
    def heads():
        Path("table.csv").write_text("head\\n")
        Path("scratch.bin").write_text("large")
        Path("serve.sh").write_text("#!/bin/sh")

    @sw.step
    def row(n, _):
        for name in ("table.csv", "all.csv", "cleared/train.log"):
            with open(name, "a") as file:
                print(n, file=file)

    @sw.step
    def tidies(_):
        os.remove("scratch.bin")
        shutil.move("serve.sh", "final.sh")

    @sw.step
    def reads(_):
        tables = [sorted(open(name)) for name in ("table.csv", "model.txt")]
        return [tables, sorted(os.listdir("guarded")), os.path.exists("scratch.bin")]

    @sw.pipeline
    def main(n: int = 3):
        first = [clears(n), guards(n), sweeps(n), swaps(n), heads()]
        rows = row.map(range(n), _=first)
        return reads([rows, tidies(first)])
"""
PLAIN = """
import json, runpy, sys, types
def step(function):
    function.map = lambda items, **fixed: [function(item, **fixed) for item in items]
    return function
sys.modules["stepwell"] = types.SimpleNamespace(step=step, pipeline=step)
print(json.dumps(runpy.run_path("pipeline.py")["main"](int(sys.argv[1]))))
"""


def tree(root):
    def entry(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or sorted(path.read_text().splitlines())

    paths = (path.relative_to(root) for path in root.rglob("*"))
    return {
        str(p): entry(root / p) for p in paths if p.parts[0] not in (".stepwell", "__pycache__")
    }


def ran(report):
    return {name for name, status in report.statuses.items() if status != "reused"}


@pytest.mark.parametrize("config", CONFIGS)
def test_every_run_leaves_what_the_script_leaves(project, tmp_path, config):
    script = Project(tmp_path / "script")
    for each in (project, script):
        each.write("stepwell.yaml", config)
        each.pipeline(STEPS)

    def run(n):
        planned = project.json("plan", "pipeline.py", "-p", f"n={n}")["steps"]
        report = project.run("-p", f"n={n}", "-j", "1")
        script.call(sys.executable, "-c", PLAIN, n)
        assert tree(project.root) == tree(script.root)
        for step in (step for step in planned if step["status"] != "depends"):
            assert (step["status"] == "reused") == (report.statuses[step["id"]] == "reused")
        return report

    first = run(2)
    assert ran(run(2)) == set()
    run(3)
    again = run(2)
    assert ran(again) == {"sweeps"} and again["result"] == first["result"]

    # A file that the store lacks goes only by the step's own hand.
    for each in (project, script):
        each.write("guarded/notes.txt", "mine")
        (each.root / "all.csv").unlink()
    report = run(2)
    assert ran(report) == {"guards"}
    assert report.step("guards")["reasons"][0]["message"] == (
        "it may remove guarded/notes.txt, and the store has no copy of that"
    )


def test_a_step_that_looks_first_is_not_second_guessed(project):
    project.pipeline("""
        @sw.step
        def fetch(version):
            if not os.path.exists("data.txt"):
                Path("data.txt").write_text(version)

        @sw.step
        def row(name):
            with open("rows.csv", "a") as file:
                file.write("head\\n" * (file.tell() == 0) + f"{name}\\n")

        @sw.pipeline
        def main(version: str): fetch(version), row.map(["x", "y"])
    """)
    project.run("-p", "version=a", "-j", "1")
    (project.root / "data.txt").unlink()
    project.run("-p", "version=b", "-j", "1")
    assert ran(project.run("-p", "version=a")) == {"fetch"}
    assert (project.root / "data.txt").read_text() == "b"
    assert sorted((project.root / "rows.csv").read_text().split()) == ["head", *"xxxyyy"]


def test_a_hit_heeds_what_decided_where_and_whether(project):
    project.pipeline("""
        @sw.step
        def make(n):
            for name in ("a.txt", "b.txt", "c.txt", "d.txt", "e.txt"):
                Path(name).write_text("x" * n)

        @sw.step
        def drops_empty(_):
            if os.path.getsize("a.txt") == 0:
                os.remove("a.txt")

        @sw.step
        def rotates(_):
            if Path("b.txt").stat().st_size > 0:
                os.remove("b.txt")
            print("row", file=open("b.txt", "a"))

        @sw.step
        def marks(_):
            if os.path.exists("done"):
                os.remove("c.txt")
            Path("done").touch()

        @sw.step
        def touches(_): Path("d.txt").touch()

        touch = sw.command("touch e.txt", name="touch")

        @sw.step
        def empties(_):
            os.makedirs("inbox", exist_ok=True)
            if not os.path.exists("inbox/0"):
                os.rmdir("inbox")
            return os.path.exists("inbox")

        @sw.step
        def saves(): Path("current").write_text("new")

        @sw.pipeline
        def main(n: int):
            made = make(n)
            drops_empty(made), rotates(made), marks(made), saves()
            touches(made), touch.options(after=[made])()
            return empties(made)
    """)
    for n in (0, 1):
        (project.root / "current").unlink(missing_ok=True)
        (project.root / "current").symlink_to(project.write(f"version{n}", "old").name)
        assert project.run("-p", f"n={n}")["result"] == bool(n)
        project.write("inbox/0", "")
    found = tree(project.root)
    wanted = {"a.txt": ["x"], "b.txt": ["row"], "c.txt": None, "version1": ["new"]}
    wanted |= {"d.txt": ["x"], "e.txt": ["x"]}
    assert {name: found.get(name) for name in wanted} == wanted


def test_a_listing_that_had_an_old_output_needs_it(project):
    project.pipeline("""
        @sw.step
        def index():
            names = os.listdir("out")
            Path("out/index.txt").write_text("index")
            return names

        @sw.pipeline
        def main(): return index()
    """)
    old = project.write("out/index.txt", "old")
    assert project.run()["result"] == ["index.txt"]
    old.unlink()
    assert project.run()["result"] == []


def test_commands_and_permissions(project):
    project.pipeline("""
        shards = sw.command("rm -rf out; mkdir out; >out/{n}; echo {n} >>all.txt", name="shards")
        allow = sw.command("chmod +x serve.sh", name="allow")

        @sw.step
        def keys():
            Path("serve.sh").write_text("#!/bin/sh")
            os.makedirs("keys", 0o700, exist_ok=True)
            Path("keys/id").write_text("made up")
            os.chmod("keys/id", 0o600)

        @sw.pipeline
        def main(n: int): shards(n=n), allow.options(after=[keys()])()
    """)
    project.run("-p", "n=1")
    assert ran(project.run("-p", "n=2")) == {"shards"}
    shutil.rmtree(project.root / "keys")
    (project.root / "serve.sh").unlink()
    assert ran(project.run("-p", "n=1")) == {"allow"}
    assert os.listdir(project.root / "out") == ["1"]
    assert (project.root / "all.txt").read_text().split() == ["1", "2", "1"]
    assert os.access(project.root / "serve.sh", os.X_OK)
    modes = [stat.S_IMODE((project.root / name).stat().st_mode) for name in ("keys", "keys/id")]
    assert modes == [0o700, 0o600]


def test_what_a_private_folder_hides_is_private_in_the_store(project):
    project.pipeline("""
        @sw.step
        def keys():
            for n, top in enumerate([Path(), sw.context().output_dir]):
                (top / "keys").mkdir(0o700, exist_ok=True)
                (top / "keys/id").write_text("hush" * (2 + n))
                (top / "open.txt").write_text("loud" * 2)
            print("hush" * 4, file=open("keys/all", "a"))
            return sw.Dir(sw.context().output_dir)

        @sw.pipeline
        def main(): keys()
    """)
    project.run()
    files = [path for path in (project.root / ".stepwell").rglob("*") if path.is_file()]
    for word, is_readable in ((b"hushhush", False), (b"loudloud", True)):
        found = [bool(p.stat().st_mode & stat.S_IROTH) for p in files if word in p.read_bytes()]
        assert len(found) >= 2 and set(found) == {is_readable}


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_a_result_is_not_stored_with_another_runs_file(project, ending):
    project.pipeline(f"""
        @sw.step
        def train(alpha):
            Path("model.txt").write_text(str(alpha))
            if alpha == 2:
                {ending or "pass"}
            while alpha == 1 and not Path(".stepwell/go").exists():
                time.sleep(0.01)

        @sw.pipeline
        def main(alpha: int): train(alpha)
    """)
    model = project.root / "model.txt"
    with project.start("run", "pipeline.py", "-p", "alpha=1") as slow:
        try:
            wait_until(lambda: model.exists() and model.read_text())
            project.run("-p", "alpha=2", code=1 if ending else 0)
        finally:
            project.write(".stepwell/go", "")
        assert "another step, job or run wrote model.txt" in slow.communicate()[1]
    for status in ("ran", "reused"):
        model.unlink()
        assert project.run("-p", "alpha=1").statuses == {"train": status}
        assert model.read_text() == "1"


def test_appended_bytes_that_another_has_replaced_are_not_stored(project):
    project.pipeline("""
        OUT = open("train.log", "w")

        @sw.step
        def train():
            print("mine", file=OUT, flush=True)
            while not Path(".stepwell/go").exists():
                time.sleep(0.01)

        @sw.pipeline
        def main(): train()
    """)
    log = project.root / "train.log"
    with project.start("run", "pipeline.py") as slow:
        try:
            wait_until(lambda: log.exists() and log.read_text())
            log.write_text("another run's\n")
        finally:
            project.write(".stepwell/go", "")
        slow.communicate()
    for status in ("ran", "reused"):
        assert project.run().statuses == {"train": status}
        assert log.read_text() == "mine\n"


NAMES = ["a", "d/a", "d/b", "d/e/a"]
ACTIONS = [
    "Path(FILE).write_text(str(n))",
    "Path(FILE).write_text(str(seen))",
    "Path(f'FOLDER/{n}').write_text('shard')",
    "print(n, file=open(FILE, 'a'))",
    "os.remove(FILE)",
    "os.truncate(FILE, 0)",
    "open('FOLDER/x', 'x').write(str(n))",  # if it were removed again, it would pass for a lock
    "os.replace(FILE, OTHER)",
    "shutil.copyfile(FILE, OTHER)",
    "os.makedirs('FOLDER', exist_ok=True)",
    "shutil.rmtree('FOLDER')",
    "shutil.rmtree('FOLDER', ignore_errors=True); os.makedirs('FOLDER')",
    "if os.path.isdir('FOLDER'): shutil.rmtree('FOLDER')",
    "if not os.path.exists(FILE): Path(FILE).write_text(str(n))",
    "for old in Path('FOLDER').glob('[0-9]'): old.unlink()",
    "if os.path.getsize(FILE) < 2: os.remove(FILE)",
    "if os.path.getsize(FILE) > 1: Path(FILE).write_text('-')",
    "if os.path.isfile(FILE): os.remove(OTHER)",
    "if os.path.islink(FILE): os.remove(FILE)",
    "for old in Path('FOLDER').glob('[ab]'):\n            if old.stat().st_size < 2: old.unlink()",
    "os.rmdir('FOLDER')",
    "Path(FILE).touch()",
    "Path(FILE).write_text('x' * n)",
    "seen.append(Path(FILE).read_text())",
    "seen.append(os.path.exists(FILE))",
    "seen.append(sorted(os.listdir('FOLDER')))",
]


def random_steps(chance, count):
    """Make pairs of steps, of which each pair has a folder to itself."""
    lines = ["import contextlib, shutil"]
    for number in range(2 * count):
        top = f"w{number // 2}"
        lines += [f"@sw.step\ndef step{number}(n, _=None):\n    seen = []"]
        lines += [f"    os.makedirs('{top}/d/e', exist_ok=True)"]  # a hit makes missing folders
        for action in chance.choices(ACTIONS, k=chance.randint(1, 4)):
            file, other = (f"'{top}/{name}'" for name in chance.sample(NAMES, 2))
            action = action.replace("FILE", file).replace("OTHER", other)
            action = action.replace("FOLDER", f"{top}/{chance.choice(['d', 'd/e'])}")
            lines += [f"    with contextlib.suppress(OSError):\n        {action}"]
        lines += ["    return seen"]
    calls = (f"(one := step{2 * i}(n), step{2 * i + 1}(n, one))" for i in range(count))
    return "\n".join([*lines, f"@sw.pipeline\ndef main(n: int): return [{', '.join(calls)}]"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 8))]
)
@pytest.mark.parametrize("config", CONFIGS)
def test_random_steps_leave_what_the_script_leaves(project, tmp_path, config, seed):
    chance, count = random.Random(seed), 40
    script, text = Project(tmp_path / "script"), random_steps(chance, count)
    for each in (project, script):
        each.write("stepwell.yaml", config)
        each.pipeline(text)
    reused = 0
    for n in (1, 1, 2, 1, 2, 2, 1, 1):
        report = project.run("-p", f"n={n}")
        values = json.loads(script.call(sys.executable, "-c", PLAIN, n).stdout)
        found, wanted = tree(project.root), tree(script.root)
        wrong = {p for p in found.keys() | wanted.keys() if found.get(p) != wanted.get(p)}
        assert (wrong, report["result"]) == (set(), values), n
        reused += 2 * count - len(ran(report))
        for number in chance.sample(range(count), count // 4):
            name, content = f"w{number}/{chance.choice(NAMES)}", chance.choice(["", "1", "mine"])
            for each in (project, script):
                each.write(name, content) if content else (each.root / name).unlink(True)
    assert reused > 4 * count


def test_going_back_makes_a_steps_own_lines_the_last_of_its_log(project):
    project.pipeline("""
        @sw.step
        def train(n):
            with open("train.log", "a") as log: log.write(f"{n} 0\\n")
            return n

        @sw.step
        def last(_): return open("train.log").read().split()[-2]

        @sw.pipeline
        def main(n: int): return last(train(n))
    """)
    given = ["11", "1", "2", "11", "11"]  # The second one's line is the end of the first one's.
    assert [project.run("-p", f"n={n}")["result"] for n in given] == given
    assert (project.root / "train.log").read_text() == "11 0\n1 0\n2 0\n11 0\n"
