"""Projects on disk, used through the real command as a user would."""

import json
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from itertools import accumulate
from pathlib import Path

STEPWELL = [str(Path(sys.executable).with_name("stepwell"))]
EXAMPLES = Path(__file__).parents[2] / "examples"

AWKWARD_NAMES = [
    "two words.txt",
    'it\'s "quoted".txt',
    "[brackets] {braces}.txt",
    "$(touch ran) `id` ;&.txt",
    "100% %20 + #1?.txt",
    "-rf",
    "данные 数据 é.txt",
]

# Appending isn't a read, so this counts real executions without changing what is reused.
PREAMBLE = """\
import os, sys, time
from pathlib import Path
import stepwell as sw

def executed(name):
    with open("executions.log", "a") as log:
        log.write(f"{name}\\n")

"""


class Report(dict):
    """What `run --json` printed, with the process's other traces."""

    stderr = ""

    @property
    def statuses(self):
        return {step["id"]: step["status"] for step in self["steps"]}

    def step(self, step_id):
        return next(step for step in self["steps"] if step["id"] == step_id)

    def reasons(self, step_id):
        return [(reason["kind"], reason["subject"]) for reason in self.step(step_id)["reasons"]]

    def folder(self, step_id):
        return Path(self.step(step_id)["output_url"])


class Project:
    def __init__(self, root):
        self.root = root
        self.env = {name: value for name, value in os.environ.items() if "STEPWELL" not in name}
        self.env["XDG_CACHE_HOME"] = str(root.parent / "cache")
        self.write("pyproject.toml", "")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def pipeline(self, text, name="pipeline.py"):
        return self.write(name, PREAMBLE + textwrap.dedent(text))

    def edit(self, name, old, new):
        path = self.root / name
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    def call(self, *command, code=0, env=None, cwd=None, input=None):
        done = subprocess.run(
            [str(word) for word in command],
            cwd=cwd or self.root,
            env=self.env | (env or {}),
            input=input or "",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=150,
        )
        assert done.returncode == code, done.stderr + done.stdout
        return done

    def cli(self, *words, **options):
        return self.call(*STEPWELL, *words, **options)

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).stdout)

    def run(self, *flags, target="pipeline.py", **options):
        done = self.cli("run", target, "--json", *flags, **options)
        report = Report(json.loads(done.stdout))
        report.stderr = done.stderr
        return report

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(
            [*STEPWELL, *words], cwd=self.root, env=self.env, text=True, process_group=0, **pipes
        )

    def executions(self):
        """How often each step really ran since the last call."""
        log = self.root / "executions.log"
        lines = log.read_text().splitlines() if log.exists() else []
        # An empty log is one that a running step has opened, and is about to write.
        if lines:
            log.unlink()
        return dict(Counter(lines))

    def most_at_once(self):
        """For steps that call `executed("+")` as they begin and `executed("-")` as they end."""
        log = self.root / "executions.log"
        changes = [int(f"{sign}1") for sign in log.read_text().split()]
        log.unlink()
        return max(accumulate(changes))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")
