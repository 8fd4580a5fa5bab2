"""Runs the cases in `cases/python` and `cases/libraries` through the real command."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from support.projects import PREAMBLE, Project, Report
from support.reuse_cases import AFTER, BEFORE, Case, read_cases

_CASES_TOGETHER = 30
_STEP = re.compile(
    r"^(@sw\.step.*\n)?((?:@.*\n)*(?:async )?def step\(.*?\)(?: -> .*?)?:)(.*)", re.M
)


def _parameters():
    """Yield each case for each observer. Those of one group share a pipeline, to save time."""
    for folder in ("python", "libraries"):
        cases = read_cases(folder, {"fallback", "plan", "fallback plan"})
        for observer in ["kernel", "fallback"] if sys.platform == "linux" else ["fallback"]:
            slow = [] if (folder, observer) == ("python", "kernel") else [pytest.mark.slow]
            for index, case in enumerate(sorted(cases, key=lambda each: each.needs)):
                # Each call looks at all the modules of its pipeline, and libraries load slowly.
                batch = index // _CASES_TOGETHER if folder == "python" else 0
                group = f"{folder}-{observer}-{case.needs.replace(' ', '')}-{batch}"
                marks = [*case.marks, *slow, pytest.mark.xdist_group(group)]
                name = f"{folder}-{case.id}-{observer}"
                yield pytest.param(group, observer, case, id=name, marks=marks)


@pytest.fixture(scope="module")
def trial(request, tmp_path_factory):
    """Run each group once, with only those of its cases that were selected."""
    tests = [each for each in request.session.items if each.path == request.path]

    @cache
    def run(group, observer):
        selected = (each.callspec.params for each in tests)
        cases = [each["case"] for each in selected if each["group"] == group]
        return Trial(tmp_path_factory.mktemp("cases"), cases, observer)

    return run


@pytest.mark.parametrize(("group", "observer", "case"), list(_parameters()))
def test_a_change_runs_a_step_exactly_when_it_counts(trial, group, observer, case):
    runs, name = trial(group, observer), case.name
    outcome = case.fields.get(observer, case.outcome)
    always = outcome.startswith("always ")
    reason = tuple(outcome.removeprefix("always ").partition(" ")[::2])
    print(runs.story(name))

    assert name in runs.first.executed
    assert bool(runs.first.report.step(name).get("notes")) == always
    for run in (runs.again, runs.changed, runs.back):
        must_run = always or (run is runs.changed and outcome not in ("reused", "stale"))
        assert (name in run.executed) == must_run
        assert run.report.statuses[name] == ("ran" if must_run else "reused")
        if must_run and (run is runs.again or not always):
            assert reason in run.report.reasons(name)

    is_fresh = runs.changed.result(name) == runs.uncached.result(name)
    assert is_fresh == (outcome != "stale")
    assert runs.first.result(name) == runs.again.result(name) == runs.back.result(name)

    planned = runs.plan.step(name)
    if expected := case.fields.get(f"{observer} plan", case.fields.get("plan")):
        assert f"{planned['status']} on {', '.join(planned['depends_on'])}" == expected
    else:
        assert planned["status"] == ("will_run" if name in runs.changed.executed else "reused")
        assert runs.plan.reasons(name) == runs.changed.report.reasons(name)


@dataclass
class Run:
    """One run of the pipeline, with the cases whose steps were really called in it."""

    report: Report
    executed: set[str]

    def result(self, name: str) -> object:
        return self.report["result"][name]


class Trial:
    """Runs some cases as one pipeline: twice, then changed, uncached, and changed back."""

    def __init__(self, folder: Path, cases: list[Case], observer: str) -> None:
        self._project = project = Project(folder / "projé")
        self._cases = cases
        self._files: dict[str, str] = {}
        self._labels: list[str] = []
        search = [str(project.root / "site-packages"), *filter(None, [os.getenv("PYTHONPATH")])]
        project.env.update(PYTHONPATH=os.pathsep.join(search), PYTHON=sys.executable)
        project.write("stepwell.yaml", "observe: python" if observer == "fallback" else "")
        names = ", ".join(case.name for case in cases)
        project.pipeline(
            f"""
            import {names}

            def call(case):
                case.step = case.step.options(name=case.__name__)
                return getattr(case, "wire", case.step)()

            @sw.pipeline
            def main():
                return {{case.__name__: call(case) for case in [{names}]}}
            """
        )
        self._set_up(BEFORE)
        self.first, self.again = self._run(), self._run()
        self._set_up(AFTER)
        self.plan = Report(project.json("plan", "pipeline.py", *self._labels))
        self.changed = self._run()
        self.uncached = self._run("--store", str(folder / "empty store"))
        self._set_up(BEFORE)
        self.back = self._run()

    def story(self, name: str) -> str:
        """Tell what became of a case in the plan and in each run, to explain a failure."""
        lines = [f"plan: {self.plan.step(name)}"]
        for label, run in vars(self).items():
            if isinstance(run, Run):
                step = run.report.step(name)
                why = f"{run.report.reasons(name)[:5]} {step.get('notes', '')}"
                lines.append(f"{label}: {step['status']} {why} -> {run.result(name)!r:.100}")
        return "\n".join(lines)

    def _set_up(self, version: int) -> None:
        project, self._labels = self._project, []
        files, scripts = {}, []
        for case in self._cases:
            for heading, text in case.sections(version).items():
                match heading.split(" ", 1):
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
                        is_module = heading == f"{case.name}.py"
                        files[heading] = _with_step(case.name, text) if is_module else text
        for name in self._files.keys() - files.keys():
            (project.root / name).unlink()
        for name, text in files.items() - self._files.items():
            path = project.write(name, text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)
        self._files = files
        shutil.rmtree(project.root / "site-packages/__pycache__", ignore_errors=True)
        project.call("sh", "-ec", "\n".join(scripts))

    def _run(self, *flags: str) -> Run:
        report = self._project.run(*flags, *self._labels)
        return Run(report, {line.removeprefix("ran ") for line in self._project.executions()})


def _with_step(name: str, code: str) -> str:
    """Make a step of the module's function `step`, and have it log each real call."""

    def logged(step: re.Match[str]) -> str:
        decorator = step[1] or "@sw.step\n"
        return f"{decorator}{step[2]}\n    executed('ran {name}')\n    {step[3].strip()}"

    return PREAMBLE + _STEP.sub(logged, code)
