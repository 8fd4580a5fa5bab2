"""A project on which the tests run real steps under a real observer."""

import json
import os
import pickle
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from stepwell.fingerprint.files import FileDigests
from stepwell.observe.observation import Observation
from stepwell.reuse.footprint import FileState, Footprint
from stepwell.reuse.kinds import kind_named
from stepwell.reuse.untracked import Untracked
from stepwell.reuse.visibility import TargetVisibility

PRELUDE = "import os, subprocess, sys\nfrom pathlib import Path\n"


class Supervisor:
    def __init__(self, *options):
        script = Path(__file__).with_name("supervisor.py")
        self.process = subprocess.Popen(
            [sys.executable, script, *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.observer, self.obstacle = self.answer()

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def start(self, request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self.answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


@dataclass
class Outcome:
    value: object
    observation: Observation
    footprint: Footprint

    @property
    def reads(self):
        return {(read.kind, read.subject) for read in self.footprint.reads}

    @property
    def uncheckable(self):
        return {(each.kind, each.subject) for each in self.footprint.uncheckable}

    @property
    def variables(self):
        return {subject for kind, subject in self.reads if kind == "env"}


class Bench:
    def __init__(self, supervisor, observer, folder):
        self.supervisor, self.observer = supervisor, observer
        self.root, self.scratch = folder / "project", folder / "scratch"
        self.root.mkdir()
        self.scratch.mkdir()

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def step(self, body, top="", parameters=""):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        self.write(
            "steps.py", f"{PRELUDE}{textwrap.dedent(top)}\ndef step({parameters}):\n{body}\n"
        )

    def start(self, calls=((),), **begin):
        (self.scratch / "answers").unlink(missing_ok=True)
        request = {"root": str(self.root), "scratch": str(self.scratch), "env": dict(os.environ)}
        request |= {"observer": self.observer, "calls": calls, "begin": begin}
        return self.supervisor.start(request)

    def finish(self):
        assert self.supervisor.answer() == 0, self.log
        outcomes = []
        for value, observation in pickle.loads((self.scratch / "answers").read_bytes()):
            if isinstance(value, RuntimeError):
                raise value
            outcomes.append(Outcome(value, observation, self.files.footprint(observation)))
        return outcomes

    def run(self, body=None, top="", **begin):
        if body is not None:
            self.step(body, top)
        self.start(**begin)
        return self.finish()[0]

    @property
    def log(self):
        return (self.scratch / "log").read_text()

    @property
    def files(self):
        return FileState(self.root, FileDigests(None), lambda text: text[::-1], [self.scratch])

    def broken(self, outcome):
        """What stands in the way of reusing this outcome now."""
        footprint, files = outcome.footprint, self.files
        outputs = footprint.written + footprint.made
        call = SimpleNamespace(visibility=TargetVisibility())
        task = SimpleNamespace(call=call, untracked=Untracked())
        now = SimpleNamespace(machine=files.machine)
        reads = [r for r in footprint.reads if not kind_named(r.kind).holds(r, now, task, outputs)]
        return {each.subject for each in reads + footprint.uncheckable} | set(footprint.changed)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
