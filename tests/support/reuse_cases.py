"""Cases of the reuse rule, read from a text file and run together as one pipeline.

    === a helper | code @@.helper | fallback: stale
    def step(): return helper()
    def helper(): return «1→2»
    --- data/@@.txt
    a file beside it

A case is a module, whose name `@@` stands for. Its `step` becomes a step, which `wire()` calls if
it needs arguments. `«before→after»` is the change. After the title comes what the change leads to:
"reused", a reason's kind and subject, or "always" and the reason why it is never reused. A third
field says where the fallback observer differs. Sections hold a file (none if its name is empty),
`env NAME`, `label NAME`, `link PATH`, or a `shell` script for the start of each version.
"""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.projects import PREAMBLE, Project, Report

OBSERVERS = ("kernel", "python")
# For tests whose fallback half can wait for the slow tier: the text of stepwell.yaml.
CONFIGS = [
    pytest.param("", id="kernel"),
    pytest.param("observe: python", id="python", marks=pytest.mark.slow),
]
_CHANGE = re.compile("«(.*?)→(.*?)»", re.DOTALL)
_STEP = re.compile(
    r"^(@sw\.step.*\n)?((?:@.*\n)*(?:async )?def step\(.*?\)(?: -> .*?)?:)(.*)", re.M
)


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    outcomes: dict[str, str]

    def sections(self, version: int) -> dict[str, str]:
        text = _CHANGE.sub(lambda change: change[version + 1], self.text)
        code, *rest = re.split(r"^--- ?(.*)\n", text, flags=re.M)
        sections = dict(zip(rest[::2], rest[1::2], strict=True))
        sections.pop("", None)
        return {f"{self.name}.py": PREAMBLE + _STEP.sub(self._counted, code), **sections}

    def _counted(self, step: re.Match[str]) -> str:
        decorator = step[1] or "@sw.step\n"
        return f"{decorator}{step[2]}\n    executed('ran {self.name}')\n    {step[3].strip()}"


def read_cases(path: Path) -> list[Case]:
    _, *pieces = re.split(r"^=== (.*)\n", path.read_text(), flags=re.M)
    cases = []
    for head, text in zip(pieces[::2], pieces[1::2], strict=True):
        name = re.sub(r"\W+", "_", head.partition(" | ")[0].lower()).strip("_")
        _, outcome, *gap = head.replace("@@", name).split(" | ")
        fallback = gap[0].removeprefix("fallback: ") if gap else outcome
        text = text.replace("@@", name).rstrip("\n") + "\n"
        cases.append(Case(name, text, {"kernel": outcome, "python": fallback}))
    return cases


@dataclass
class Stage:
    report: Report
    executed: set[str]
    results: dict[str, object]


class Trial:
    """The runs of some cases: twice before the change, after it, uncached, and changed back."""

    def __init__(self, folder: Path, cases: list[Case], observer: str) -> None:
        self._project = project = Project(folder / "projé")
        self._cases, self._observer = cases, observer
        self._files: dict[str, str] = {}
        search = [str(project.root / "site-packages"), *filter(None, [os.getenv("PYTHONPATH")])]
        project.env.update(PYTHONPATH=os.pathsep.join(search), PYTHON=sys.executable)
        project.write("stepwell.yaml", "observe: python" if observer == "python" else "")
        names = [case.name for case in cases]
        project.pipeline(
            f"""
            import {", ".join(names)}

            def call(case):
                case.step = case.step.options(name=case.__name__)
                return getattr(case, "wire", case.step)()

            @sw.pipeline
            def main():
                return {{case.__name__: call(case) for case in [{", ".join(names)}]}}
            """
        )
        self._set_up(0)
        self.first, self.again = self._run(), self._run()
        self._set_up(1)
        self.plan = {each["id"]: each for each in self._json("plan")["steps"]}
        self.changed = self._run()
        self.uncached = self._run("--store", str(folder / "empty store"))
        self._set_up(0)
        self.back = self._run()

    def check(self, case: Case) -> None:
        name, outcome = case.name, case.outcomes[self._observer]
        always = outcome.startswith("always ")
        reason = tuple(outcome.removeprefix("always ").partition(" ")[::2])
        assert name in self.first.executed, "it didn't run at first"
        assert bool(self.first.report.step(name).get("notes")) == always, self._story(name)
        for stage in (self.again, self.changed, self.back):
            runs = always or (stage is self.changed and outcome not in ("reused", "stale"))
            assert (name in stage.executed) == runs, self._story(name)
            assert stage.report.statuses[name] == ("ran" if runs else "reused")
            if runs and (stage is self.again or not always):
                assert reason in stage.report.reasons(name), self._story(name)
        planned = {"reused": "reused", "ran": "will_run"}[self.changed.report.statuses[name]]
        assert self.plan[name]["status"] in (planned, "depends")
        fresh = self.changed.results[name] == self.uncached.results[name]
        assert fresh == (outcome != "stale"), self._story(name)
        assert self.first.results[name] == self.again.results[name] == self.back.results[name]

    def _story(self, name: str) -> str:
        stages = {label: each for label, each in vars(self).items() if isinstance(each, Stage)}
        return "\n".join(
            f"{label}: {each.report.statuses[name]} {each.report.reasons(name)[:5]} "
            f"{each.report.step(name).get('notes', '')} -> {each.results[name]!r:.100}"
            for label, each in stages.items()
        )

    def _set_up(self, version: int) -> None:
        project, self._labels = self._project, []
        files, scripts = {}, []
        for case in self._cases:
            for head, text in case.sections(version).items():
                match head.split(" ", 1):
                    case ["env", name]:
                        project.env.pop(name, None)
                        project.env.update({name: text.strip()} if text.strip() else {})
                    case ["label", name]:
                        self._labels += ["--label", f"{name}={text.strip()}"]
                    case ["link", path]:
                        scripts.append(f"ln -sfn {text.strip()} {path}")
                    case ["shell"]:
                        scripts.append(text)
                    case _:
                        files[head] = text
        for name in self._files.keys() - files.keys():
            (project.root / name).unlink()
        for name, text in files.items() - self._files.items():
            path = project.write(name, text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)
        self._files = files
        shutil.rmtree(project.root / "site-packages/__pycache__", ignore_errors=True)
        project.call("sh", "-ec", "\n".join(scripts))

    def _json(self, command: str) -> dict:
        return self._project.json(command, "pipeline.py", *self._labels)

    def _run(self, *flags: str) -> Stage:
        report = self._project.run(*flags, *self._labels)
        executed = {line.removeprefix("ran ") for line in self._project.executions()}
        return Stage(report, executed, report["result"])
