"""Shell commands as steps."""

import sys

import pytest
from support.projects import AWKWARD_NAMES


def test_awkward_names_stay_literal(project):
    for name in AWKWARD_NAMES:
        project.write(f"in [1] $(x)/{name}", name)
    project.pipeline("""
        copy = sw.command('cp {file} {out}/ && printf %s "{word}" > {out}/word', name="co py #1")
        gather = sw.command(
            'while IFS= read -r d; do cp "$d"/* {out}; done < {folders}; '
            "echo {folder} > {out}/where",
            name="gather",
        )

        @sw.step
        def read(folder): return {path.name: path.read_text() for path in folder.iterdir()}

        @sw.pipeline
        def main(word: str):
            copies = copy.map(sw.files("in [1] $(x)"), word=word)
            return read(gather(copies, sw.Dir("in [1] $(x)")))
    """)
    word = "-n $(touch ran) `touch ran` '\" * %s {x} \\"
    run = project.run("-p", f"word={word}")
    where = f"{project.root}/in [1] $(x)\n"
    assert run["result"] == {name: name for name in AWKWARD_NAMES} | {"word": word, "where": where}
    assert not (project.root / "ran").exists()
    assert run.folder("co py #1").name == "co py #1"
    assert {path.name for path in run.folder("gather").iterdir()} > set(AWKWARD_NAMES)
    assert set(project.run("-p", f"word={word}").statuses.values()) == {"reused"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what a command reads")
def test_a_command_is_reused_until_something_that_it_reads_changes(project):
    project.write("tool.sh", "cat table.txt")
    project.write("table.txt", "1")
    project.write("bin/suffix", "#!/bin/sh\necho a").chmod(0o755)
    project.pipeline("""
        @sw.pipeline
        def main():
            sw.command("sh tool.sh > {out}/x", name="script")()
            sw.command("bin/suffix > {out}/x", name="program")()
            sw.command('echo "$MODE" > {out}/x', name="variable")()
            sw.command('echo "$STEPWELL_RUN_ID $STEPWELL_STEP_ID" > {out}/x', name="identity")()
    """)

    def ran(**env):
        run = project.run(env=env)
        assert (run.folder("identity") / "x").read_text() == f"{run['id']} identity\n"
        return {step for step, status in run.statuses.items() if status == "ran"} - {"identity"}

    assert ran() == {"script", "program", "variable"}
    assert ran(UNRELATED="1") == set()
    project.write("table.txt", "2")
    assert ran(MODE="fast") == {"script", "variable"}
    project.write("tool.sh", "head table.txt")
    project.write("bin/suffix", "#!/bin/sh\necho b")
    assert ran(MODE="fast") == {"script", "program"}


def test_a_failing_command_shows_the_end_of_its_log(project):
    project.pipeline("""
        @sw.pipeline
        def main(): sw.command("seq 100; echo no such table >&2; exit 3", name="load")()
    """)
    run = project.run(code=1)
    error = run.step("load")["error"]
    assert error["message"] == "the command exited with status 3"
    assert error["log_tail"].splitlines()[-2:] == ["100", "no such table"]
    assert "  100\n  no such table\n" in run.stderr


def test_where_the_user_was_before_is_no_read_of_bash(project, tmp_path):
    project.pipeline("""
        greet = sw.command("bash -c 'echo hello'", name="greet")

        @sw.pipeline
        def main(): greet()
    """)
    (before := tmp_path / "before").mkdir()
    project.run(env={"OLDPWD": str(before)})
    before.rmdir()
    assert project.run().statuses == {"greet": "reused"}


def test_the_output_of_a_pipe_that_failed_is_not_kept(project):
    project.pipeline("""
        rows = sw.command("cat {first} rest.txt | sort > {out}/rows\\nyes | head -n 1", name="rows")

        @sw.pipeline
        def main(): rows(sw.File("first.txt"))
    """)
    project.write("first.txt", "b\n")
    for _ in range(2):
        assert "line 1 (cat | sort) failed with status 1" in project.run(code=1).stderr
    project.write("rest.txt", "a\n")
    assert (project.run().folder("rows") / "rows").read_text() == "a\nb\n"
