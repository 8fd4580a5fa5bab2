import re

import pytest

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("#" * 300_000, "over 256 KiB"),
        ("store: " + "[" * 80 + "]" * 80, "nested"),
        (ALIASES, "aliases"),
    ],
    ids=["size", "nesting", "aliases"],
)
def test_an_outsize_config_is_refused(project, config, words):
    project.write("stepwell.yaml", config)
    assert words in project.cli("runs", code=2).stderr


def test_an_endless_map_is_refused(project):
    project.pipeline("""
        import itertools

        @sw.pipeline
        def main():
            return sw.step(abs).map(itertools.count())
    """)
    assert "at most 1,000,000 items" in project.cli("check", "pipeline.py", code=2).stderr


def test_a_flood_of_output_is_cut_in_the_middle(project):
    project.pipeline("""
        @sw.step
        def chatty():
            print("first")
            for _ in range(800):
                print("x" * 50_000)
            print("last")

        @sw.pipeline
        def main():
            chatty()
    """)
    log = (project.run().folder("chatty") / "log.txt").read_text()
    mark = re.search(r"\n\[Stepwell cut ([\d,]+) bytes of output here\]\n", log)
    assert log.startswith("first\n") and log.endswith("last\n")
    assert len(log) - len(mark.group()) + int(mark[1].replace(",", "")) == 800 * 50_001 + 11


def test_names_cannot_lead_outside_the_store(project):
    project.write(
        "stepwell.yaml", "store: deep/store\nlayout: '{experiment}/{step_name}/{run_id}/{step_id}'"
    )
    project.pipeline("""
        @sw.pipeline
        def main():
            for name in ("..", "../../up", "/abs", "a\\\\b"):
                sw.step(lambda: 1, name=name)()
    """)
    for experiment in ("..", "../../out", "_store"):
        for step in project.run("--experiment", experiment)["steps"]:
            folder = project.root.joinpath(step["output_url"]).resolve()
            assert folder.parents[3] == project.root / "deep/store"
            assert folder.parents[2].name != "_store"
