"""Taking one project through all modes, in step with plain Python."""

import json
import os
import random
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from differential.generator import EXTRAS
from differential.oracle import Difference, Outcome, compare, snapshot
from differential.sources import write_project

PLAIN = str(Path(__file__).with_name("plain.py"))
SECONDS = 300
# These lie on the import path of every run, outside the project.
SITE = {
    "shipping.py": (
        "from stepwell.backends.local.process import ProcessBackend\n"
        "class Shipping(ProcessBackend):\n    in_place = False\n"
    ),
    "shipping-1.dist-info/METADATA": "Name: shipping\nVersion: 1\n",
    "shipping-1.dist-info/entry_points.txt": "[stepwell.backends]\nshipping = shipping:Shipping\n",
}
# A fork would miss this thread, so each task gets a fresh interpreter. The project can't see it.
THREAD = (
    "import os, threading, time\n"
    "if os.environ.pop('WITH_THREAD', ''):\n"
    "    threading.Thread(target=time.sleep, args=[999], daemon=True).start()\n"
)
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@dataclass(frozen=True)
class Mode:
    """One run. Those with the same checkout follow one another there, with one store."""

    checkout: str
    like: str  # the mode whose run of plain Python it is compared with
    n: int = 1
    jobs: int | None = None


MODES = {
    "cold": Mode("history", "cold", jobs=1),
    "reused": Mode("history", "reused"),
    "other": Mode("history", "other", n=2),
    "return": Mode("history", "return"),
    "edited": Mode("history", "edited"),  # the user has changed, deleted and added files
    "moved": Mode("moved", "cold"),  # a new checkout that is given the history's store
    "parallel": Mode("parallel", "cold", jobs=2),
    "fresh": Mode("fresh", "cold"),
    "fresh-again": Mode("fresh", "reused"),  # in forks again
    "job": Mode("job", "cold"),
    "job-again": Mode("job", "reused"),  # without jobs again
}


class Trial:
    """A project's runs, in a folder that is left with their checkouts, output and `replay.sh`."""

    def __init__(self, project, folder, bin_folder):
        self.project, self.folder, self.bin = project, folder, Path(bin_folder)
        self.place = folder / "my projé"  # holds the checkouts
        self.plain, self.passed = {}, {}  # outcomes by mode
        self.script = ['cd "$(dirname "$0")" && top=$PWD && rm -rf replay && mkdir replay']
        self.script.append('cp -a "my projé"/project* replay && cd replay')

    def run(self, modes=None):
        """Give the differences. The modes that the given ones build on are run too."""
        write_project(self.project, self.place / "project")
        for name, text in (SITE | {"sitecustomize.py": THREAD}).items():
            (self.folder / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "site" / name).write_text(text)
        (self.folder / "tmp").mkdir()
        found, spoiled = [], {mode for each in self.project.parts for mode in each.part.gaps}
        for name in _with_needs(modes or {*MODES} - {*EXTRAS} | {*self.project.extras}):
            mode = MODES[name]
            if mode.checkout in spoiled or not self._run_plain(mode.like):
                continue
            got = self._run_stepwell(name, mode)
            if name == "cold" and self.project.refreshes and not got.has_failed:
                self._checkout("fresh")
                self._shell("cp -a history/.stepwell fresh")
            differences = compare(self.project, name, got, self.plain, mode.like, self.passed)
            found += (differences := [Difference(name, *each) for each in differences])
            if differences or got.has_failed:  # its files are no longer those of plain Python
                spoiled |= {mode.checkout, "moved"} if name == "cold" else {mode.checkout}
            else:
                self.passed[name] = got
        (self.folder / "replay.sh").write_text("\n".join([*self.script, ""]), encoding="utf-8")
        return found

    def _run_plain(self, name):
        """Tell whether plain Python succeeds, which it needn't after the user's edits."""
        if name not in self.plain:
            if name == "edited":
                self._edit()
            options = ascii({"params": self.project.params(MODES[name].n)})
            copying = ",".join(str(each.number) for each in self.project.parts if each.part.copies)
            argv = [PLAIN, "pipeline.py", options, copying, *["script"] * self.project.is_script]
            self.plain[name] = plain = self._start(f"{name}-plain", "plain", argv, {})
            assert name == "edited" or not plain.code, f"{self.folder}:\n{plain.stderr}"
        return not self.plain[name].code

    def _run_stepwell(self, name, mode):
        options = {"jobs": mode.jobs or self.project.jobs}
        if name == "job":
            options["profile"] = "job"
        if name == "fresh" and self.project.refreshes:
            options["refresh"] = self._ran_far()
        if name == "moved":
            # The old checkout is renamed, so that no path into it goes on working.
            self._checkout("moved")
            self._shell("mv history/.stepwell moved && mv history history-before-move")
        if self.project.is_script:
            argv = ["pipeline.py", repr(options | {"params": self.project.params(mode.n)})]
        else:
            argv = [str(self.bin / "stepwell"), "run", "pipeline.py", "--json"]
            argv += [f"--refresh={step}" for step in options.pop("refresh", [])]
            argv += [f"--{option}={value}" for option, value in options.items()]
            argv += [f"--param={key}={text}" for key, text in self.project.typed(mode.n).items()]
        env = {"WITH_THREAD": "1"} if name == "fresh" else {}
        return self._start(name, mode.checkout, argv, env)

    def _ran_far(self):
        steps = self.passed["cold"].report["steps"] if "cold" in self.passed else []
        return sorted({step["name"] for step in steps} & {*self.project.far})

    def _edit(self):
        """Do the same to a few data files and outputs in both checkouts."""
        rng = random.Random(self.project.seed)
        files = [*self.plain.values()][-1].files
        paths = [path for path in sorted(files) if path.endswith((".txt", ".csv", ".ckpt"))]
        for path in rng.sample(paths, min(len(paths), 3)):
            stray = shlex.quote(path.replace(".", "-mine.", 1))
            edit = rng.choice(["rm {0}", "echo 7 > {0}", "echo 7 >> {0}", "echo 7 > {1}"])
            # A missing `File` is a mistake, even if plain Python never opens it.
            if edit.startswith("rm") and any(path in each.part.data for each in self.project.parts):
                continue
            for checkout in ("plain", "history"):
                self._shell(f"(cd {checkout} && {edit.format(shlex.quote(path), stray)})")

    def _shell(self, line):
        self.script.append(line)
        subprocess.run(line, shell=True, cwd=self.place, check=True)

    def _checkout(self, name):
        if not (self.place / name).exists():
            shutil.copytree(self.place / "project", self.place / name, symlinks=True)
            self.script.append(f"cp -a project {name}")
        return self.place / name

    def _start(self, name, checkout, argv, env):
        root, argv = self._checkout(checkout), [str(self.bin / "python"), *argv]
        env = env | (ASCII if self.project.is_ascii else {})
        words = shlex.join([*map("=".join, env.items()), *argv])
        self.script.append(f"echo '== {name}'; (cd {checkout} && env PYTHONPATH=$top/site {words})")
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("STEPWELL", "PYTHON"))
        }
        own = {"PYTHONPATH": "site", "TMPDIR": "tmp", "XDG_CACHE_HOME": "../cache"}
        env |= {key: os.path.normpath(self.folder / value) for key, value in own.items()}
        env = inherited | {"OMP_NUM_THREADS": "1"} | env
        out, err = self.folder / f"{name}.out", self.folder / f"{name}.err"
        with out.open("w") as stdout, err.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            try:
                code = subprocess.call(argv, cwd=root, env=env, timeout=SECONDS, **streams)
            except subprocess.TimeoutExpired:
                code = "none, as it hangs"
        try:
            report = json.loads(out.read_bytes())
        except ValueError:
            report = {}
        return Outcome(code, report, err.read_text("utf-8", "replace"), snapshot(root))


def _with_needs(modes):
    """Give these modes in their order, with the cold run and those before them in a checkout."""
    names = [*MODES]
    return [
        name
        for place, name in enumerate(names)
        if name == "cold"
        or any(
            MODES[later].checkout == MODES[name].checkout for later in {*names[place:]} & {*modes}
        )
    ]
