"""These tests play the platform: they start an export's tasks by hand, with no SDK or container."""

import json
import sys

from support.projects import Report

# It prints the commands of a map's tasks by their roles, and that of the last step.
COMMANDS = """
import json, sys
from msgspec.structs import replace
from stepwell.cli import export, main
from stepwell.integrations.exports.platform import Platform

class ByHand(Platform):
    title, extra, modules = "by hand", "", ()
    pin = validate = submit = lambda *_: None

    def documents(self, plan):
        mapped, last = plan.stages
        specs = {role: replace(mapped.spec, role=role) for role in ("split", "batch", "gather")}
        commands = {role: spec.argv() for role, spec in (specs | {"last": last.spec}).items()}
        with open("../commands.json", "w") as file:
            json.dump({role: mapped.command()[1:] + argv for role, argv in commands.items()}, file)
        return []

export._platform = lambda name: ByHand
main.main()
"""
PIPELINE = """
    import stepwell as sw

    @sw.step(allow_failures=1, max_parallel=2)
    def invert(file):
        print("reading", file.name)
        return 1 / int(file.read_text())

    @sw.step
    def summary(values, failed):
        return [values, [file.name for file in failed]]

    @sw.pipeline
    def main():
        inverted = invert.map(sw.files("data/*.txt"))
        return summary(inverted, inverted.failed)
"""


def test_a_map_is_split_run_in_batches_and_gathered(project):
    project.write("pipeline.py", PIPELINE)
    for number in (0, 2, 4):
        project.write(f"data/{number}.txt", str(number))
    flags = "-o", "out.yaml", "--image", f"train@sha256:{'1' * 64}"
    project.call(sys.executable, "-c", COMMANDS, "export", "kfp", "pipeline.py", *flags)
    commands = json.loads((project.root.parent / "commands.json").read_text())
    output = project.root.parent / "batches.json"

    def start(role, *arguments):
        project.call(sys.executable, *commands[role], "run=first", *arguments)

    start("split", f"output={output}")
    assert json.loads(output.read_text()) == [0, 1]
    start("batch", "batch=1")
    start("batch", "batch=0")
    start("gather")
    start("last")
    report = Report(project.json("show", "first"))
    assert (report["status"], report["result"]) == ("succeeded", [[0.5, 0.25], ["0.txt"]])
    assert report.step("invert")["items"] == {"ran": 2, "reused": 0, "failed": 1}
    log = project.cli("logs", "first", "invert").stdout
    assert "[1] reading 2.txt" in log and log.count("[0] ZeroDivisionError") == 1
