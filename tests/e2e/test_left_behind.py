"""A job gets what a local step would find, or fails and names it."""

import pytest
from integrations.exports.job_runner import PipelineRun, export_quickly

pytestmark = pytest.mark.slow

BACKEND = """
    import os
    from unittest.mock import patch
    from stepwell.backends.local.process import ProcessBackend

    class Shipping(ProcessBackend):
        in_place = False
        inherits_env = False

        def submit(self, request):
            with patch.dict(os.environ):
                os.environ.pop("RATE", None)
                return super().submit(request)
"""


@pytest.fixture
def project(project):
    project.write("../plugins/shipping.py", BACKEND)
    project.write("../plugins/shipping-1.dist-info/METADATA", "Name: shipping\nVersion: 1")
    project.write("../plugins/shipping-1.dist-info/RECORD", "shipping.py,,")
    entry = "[stepwell.backends]\nshipping = shipping:Shipping"
    project.write("../plugins/shipping-1.dist-info/entry_points.txt", entry)
    project.env["PYTHONPATH"] = str(project.root.parent / "plugins")
    project.write("stepwell.yaml", "compute: {__default__: {backend: shipping}}")
    project.write(".gitignore", "data/\nmodels/\nlarge-*\nlocal.json\n")
    for name in ("data/a.csv", "data/deep/b.csv", "parts/small.csv", "parts/large-1.csv"):
        project.write(name, "x\n1\n")
    return project


def test_each_way_of_looking_is_caught_and_the_remedy_works(project):
    project.write("models/old/model.txt", "old")
    project.write("local.json", "{}")
    project.write("../shared/lib/__init__.py", "ONE = 1")
    (project.root / "src").symlink_to("../shared")
    (project.root / "link").symlink_to("data")
    project.pipeline("""
        import glob, shutil, sqlite3, subprocess
        from lib import ONE

        def native():
            import duckdb
            return duckdb.sql("select count(*) from 'parts/*.csv'").fetchall()[0][0]

        def saves():
            if not os.path.exists("data/never.csv"):
                shutil.rmtree("models")
                os.mkdir("models")
                Path("models/model.txt").write_text("new")
            return len(glob.glob("*.py") + glob.glob("data/*.txt")) + ONE

        WAYS = {
            "glob": lambda: len(glob.glob("data/*.csv")),
            "walk": lambda: sum(len(names) for _, _, names in os.walk("data/deep")),
            "exists": lambda: os.path.exists("link/a.csv"),
            "open": lambda: open("local.json").read(),
            "shell": lambda: subprocess.getoutput("ls parts | wc -l"),
            "native": native,
            "saves": saves,
        }

        @sw.step(allow_failures=7)
        def look(way):
            return WAYS[way]()

        @sw.pipeline
        def main():
            return look.map(list(WAYS))
    """)
    report = project.run()
    assert report["result"] == [2]
    errors = [each["error"] for each in report.step("look")["failed_items"]]
    named = ["data/a.csv", "data/deep/b.csv", "data/a.csv", "local.json"]
    named += ["parts/large-1.csv"] * 2
    assert [e["message"].split()[3].rstrip(",") for e in errors] == named
    assert "FileNotFoundError" in errors[3]["message"]
    project.write(".stepwellignore", "\n".join(each["hint"].split("`")[1] for each in errors))
    assert project.run()["result"] == [1, 1, True, "{}", "2", 2, 2]


def test_a_result_from_before_the_data_came_is_not_reused(project):
    project.pipeline("""
        @sw.step
        def count():
            return len(list(Path("data").glob("*.new")))

        @sw.pipeline
        def main():
            return count()
    """)
    assert project.run()["result"] == 0
    project.write("data/a.new", "")
    assert "looked for data/a.new" in project.run(code=1).stderr


def test_an_import_counts_for_the_steps_that_use_what_it_read(project):
    project.write(".env", "RATE=5\n")
    project.pipeline("""
        import duckdb, glob

        if os.path.exists(".env"):
            os.environ.update([Path(".env").read_text().strip().split("=")])
        FILES = glob.glob("data/*.csv")
        QUERY = "select count(*) from 'parts/*.csv'"

        @sw.step
        def uses_files():
            return len(FILES)

        @sw.step
        def uses_rate():
            return os.environ.get("RATE", "1")

        @sw.step
        def reads(file):
            return file.read_text()

        @sw.pipeline
        def main():
            return uses_files(), uses_rate(), reads(sw.File(FILES[0]))

        ROWS = duckdb.connect().sql(QUERY).fetchall()[0][0]

        @sw.step
        def uses_rows():
            return ROWS

        @sw.pipeline
        def native():
            return uses_rows()
    """)
    report = project.run(code=1)
    assert report.statuses["reads"] == "ran"
    assert "import looked for data/a.csv" in report.step("uses_files")["error"]["message"]
    assert ".env (for RATE)" in report.step("uses_rate")["error"]["message"]
    assert "parts/large-1.csv" in project.run(target="pipeline.py:native", code=1).stderr


@pytest.mark.parametrize(
    ("body", "who"), [("count()", "it"), ("echo(glob.glob('data/*.csv'))", "the pipeline's body")]
)
def test_an_exported_task_names_what_it_lacks(project, body, who):
    target = '{backend: azureml, cluster_name: cpu, environment: "train:3"}'
    project.write("stepwell.yaml", f"compute: {{__default__: {target}}}")
    project.pipeline(f"""
        import glob

        @sw.step
        def count():
            return len(glob.glob("data/*.csv"))

        @sw.step
        def echo(names):
            return names

        @sw.pipeline
        def main():
            return {body}
    """)
    export_quickly(project, "pipeline.py")
    run = PipelineRun(project, "first").run()
    assert any(run.codes.values())
    assert f"{who} looked for data/a.csv" in "".join(run.logs.values())


@pytest.mark.parametrize("read", ["open('data/a.csv').read()", "getoutput('cat data/*.csv')"])
def test_an_import_that_opens_or_starts_a_program_names_what_it_lacks(project, read):
    project.pipeline(f"""
        from subprocess import getoutput

        TEXT = {read}

        @sw.step
        def use():
            return TEXT

        @sw.pipeline
        def main():
            return use()
    """)
    error = project.run(code=1).step("use")["error"]
    assert "stayed behind" in error["message"] and "`!data/a.csv`" in error["hint"]


def test_what_a_program_writes_comes_back_without_ptrace(project):
    project.write("stepwell.yaml", "observe: python\ncompute: {__default__: {backend: shipping}}")
    project.pipeline("""
        @sw.step
        def split(): os.system("mkdir -p out/split; cp parts/small.csv out/split")

        @sw.pipeline
        def main(): split()
    """)
    project.run()
    assert (project.root / "out/split/small.csv").read_text() == "x\n1\n"


def test_what_lies_beside_a_file_is_found_or_named(project):
    project.write("data/a.label", "cat")
    project.write("parts/small.label", "dog")
    project.pipeline("""
        @sw.step(allow_failures=1)
        def label(table):
            beside = table.path.with_suffix(".label")
            return beside.read_text() if beside.exists() else None

        @sw.step
        def count(table):
            return len(list(table.path.parent.glob("*.label")))

        @sw.pipeline
        def main():
            names = ["parts/small.csv", "data/deep/b.csv", "data/a.csv"]
            return label.map([sw.File(name) for name in names])

        @sw.pipeline
        def listing():
            return count(sw.File("data/a.csv"))
    """)
    report = project.run(target="pipeline.py:main")
    assert report["result"] == ["dog", None]
    assert "looked for data/a.label" in report.step("label")["failed_items"][0]["error"]["message"]
    assert "looked for data/a.label" in project.run(target="pipeline.py:listing", code=1).stderr
    project.write(".stepwellignore", "!data/")
    project.write("data/deep/b.label", "cow")
    assert project.run(target="pipeline.py:main")["result"] == ["dog", "cow", "cat"]
    assert project.run(target="pipeline.py:main").statuses == {"label": "reused"}
