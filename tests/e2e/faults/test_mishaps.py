"""Seeded mishaps befall a training pipeline. None may cost a file, a record or a secret."""

import json
import os
import random
import signal
from contextlib import suppress

import pytest
from support.faulty import contents, flags, processes_in, stored
from support.projects import wait_until

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")

EPOCHS = 6
TOKEN, PASSWORD, LOADED = "planted-token-71", "planted-password-72", "planted-key-73"
TRAINING = f"""
    import json, signal

    @sw.step
    def prepare(data: sw.File):
        Path("build").mkdir(exist_ok=True)
        Path("build/features.txt").write_text(data.read_text() * 2)
        with open("build/key.pem", "w", opener=lambda *how: os.open(*how, 0o600)) as key:
            key.write("for the owner's eyes")
        return sw.File("build/features.txt")

    def break_down(*_):
        raise RuntimeError(f"can't sign in with {{os.environ['SERVICE_KEY']}}")

    @sw.step
    def train(features: sw.File, rate: int, token: str, config: dict):
        os.environ["SERVICE_KEY"] = Path(".env").read_text().partition("=")[2]
        signal.signal(signal.SIGUSR1, break_down)
        signal.signal(signal.SIGUSR2, lambda *_: time.sleep(600))
        context, size = sw.context(), int(features.read_text()) + int(Path("bias.txt").read_text())
        last, partial = context.checkpoint_dir / "last", context.checkpoint_dir / "partial"
        done, weight = json.loads(last.read_text()) if last.exists() else (0, 0)
        for epoch in range(done, {EPOCHS}):
            weight += rate * size
            print(f"epoch {{epoch}} on {{config['database']}}", token, os.environ["SERVICE_KEY"])
            sw.log_metric("weight", weight, step=epoch)
            (context.output_dir / "model.bin").write_text(f"{{weight:9}}" * 150_000)
            partial.write_text(json.dumps([epoch + 1, weight]))
            partial.replace(last)
            executed(f"{{os.getpid()}}")
            time.sleep(0.03)
        (context.output_dir / "model.bin").write_text(f"{{weight:9}}" * 150_000)
        return weight

    @sw.pipeline
    def main(rate: int, token: str, database: str, data: sw.File = sw.File("data.txt")):
        return train(prepare(data), rate, token, {{"database": database}}), data
"""


class Workshop:
    """A project in use, with what its user's files and its succeeded runs must hold."""

    def __init__(self, project, seed):
        self.project, self.rng = project, random.Random(seed)
        self.store = project.root / ".stepwell"
        self.rate, self.data, self.bias = 1, 1, 0
        self.records, self.weights = {}, {}
        project.pipeline(TRAINING)
        project.write(".env", f"SERVICE_KEY={LOADED}").chmod(0o600)
        project.write("saved/notes.txt", "mine")
        self.files = contents(project.root)
        self.write("data.txt", self.data)
        self.write("bias.txt", self.bias)

    def write(self, name, value):
        self.files[name] = self.project.write(name, str(value)).read_bytes()

    def secrets(self):
        return flags(token=TOKEN, database=f"postgres://me:{PASSWORD}@db/x")

    def run(self):
        report = self.project.run(*flags(rate=self.rate), *self.secrets())
        step = self.rate * (int(str(self.data) * 2) + self.bias)
        weight = self.weights[report["id"]] = EPOCHS * step
        assert report["result"][0] == weight
        folder = report.folder("train")
        assert (folder / "model.bin").read_text() == f"{weight:9}" * 150_000
        series = json.loads((folder / "step.json").read_text())["series"]["weight"]
        assert series == [[epoch, (epoch + 1) * step] for epoch in range(EPOCHS)]
        assert (self.project.root / "build/features.txt").read_text() == str(self.data) * 2
        (journal,) = self.store.glob(f"_store/journals/*-{report['id']}")
        for path in *journal.iterdir(), folder / "step.json", folder / "log.txt":
            self.records[journal, path] = path.read_bytes()
        return report

    def check(self):
        root = self.project.root
        assert {name: (root / name).read_bytes() for name in self.files} == self.files
        for journal in {journal for journal, _ in self.records if journal.exists()}:
            record = {path: data for (run, path), data in self.records.items() if run == journal}
            assert {path: path.read_bytes() for path in {*record, *journal.iterdir()}} == record
        for name, data in contents(self.store).items():
            leaked = [s for s in (TOKEN, PASSWORD, LOADED) if s.encode() in data + name.encode()]
            assert not leaked, name
        for path in (path for path in root.rglob("*") if path.is_file()):
            if path.read_bytes() == b"for the owner's eyes":
                assert path.stat().st_mode & 0o077 == 0, path

    def interrupt(self, victim, number, cancel=False):
        """End a new training midway. What it did so far stays, and isn't done again."""
        self.rate += 1
        project, log = self.project, self.project.root / "executions.log"
        project.executions()
        epochs = self.rng.randint(1, EPOCHS - 2)
        with project.start("run", "pipeline.py", *flags(rate=self.rate), *self.secrets()) as driver:
            wait_until(lambda: log.exists() and len(log.read_text().split()) >= epochs)
            if (victim, number) == ("driver", signal.SIGKILL):  # a line on its way dies with it
                wait_until(lambda: f"epoch {epochs - 1} on" in self.latest_log())
            with suppress(ProcessLookupError):
                os.kill(int(log.read_text().split()[0]) if victim == "step" else driver.pid, number)
            if cancel:
                project.cli("cancel")
            driver.communicate()
        wait_until(lambda: not processes_in(project.root))
        finished = sum(project.executions().values())
        project.cli("gc")
        assert f"epoch {epochs - 1} on" in project.cli("logs", "latest", "train").stdout
        project.cli("get", "train", "model.bin")
        self.check()
        if self.rng.random() < 0.3:
            self.correct_the_data()
        else:
            self.run()
            assert sum(project.executions().values()) <= EPOCHS - finished

    def latest_log(self):
        run_id = max(self.store.glob("_store/journals/*")).name.rpartition("-")[2]
        return "".join(log.read_text() for log in self.store.glob(f"runs/*/{run_id}/train/log.txt"))

    def kill_the_driver(self):
        self.interrupt("driver", signal.SIGKILL)

    def press_ctrl_c(self):
        self.interrupt("driver", signal.SIGINT)

    def cancel_the_run(self):
        self.interrupt("step", signal.SIGUSR2, cancel=True)

    def kill_the_step(self):
        self.interrupt("step", signal.SIGKILL)

    def fail_the_step(self):
        self.interrupt("step", signal.SIGUSR1)

    def correct_the_data(self):
        name = self.rng.choice(["data", "bias"])
        setattr(self, name, getattr(self, name) + 1)
        self.write(f"{name}.txt", getattr(self, name))

    def run_twice_at_once(self):
        """Both build the same files, from other data."""
        self.correct_the_data()
        self.write("other.txt", self.data + 100)
        words = "run", "pipeline.py", *flags(rate=self.rate), *self.secrets()
        others = [], flags(data="other.txt")
        for driver in [self.project.start(*words, *more) for more in others]:
            driver.communicate()

    def remove_what_was_built(self):
        (self.project.root / "build" / self.rng.choice(["features.txt", "key.pem"])).unlink()

    def zero_objects(self):
        paths = stored(self.project, "objects") + stored(self.project, "copies")
        for path in self.rng.sample(paths, len(paths) // 2):
            mode = path.stat().st_mode
            path.chmod(0o600)
            path.write_bytes(bytes(path.stat().st_size))
            path.chmod(mode)

    def edit_a_step_folder(self):
        report = self.run()
        (model := report.folder("train") / "model.bin").chmod(0o644)
        model.write_text("tampered!" * 150_000)
        saved = self.project.cli("get", "train", "model.bin").stdout
        assert saved == f"{self.weights[report['id']]:9}" * 150_000

    def get_into_the_project(self):
        self.project.cli("get", "train", "-o", "saved", "--force")
        self.project.cli("get", "-o", "saved", "--force")

    def resume_after_a_change(self):
        latest = self.project.json("show")["id"]
        self.correct_the_data()
        assert self.project.json("resume", latest)["result"][0] == self.weights[latest]

    def collect(self):
        size = self.rng.choice([1, 4, 8]) << 20
        report = self.project.json("gc", "--max-size", f"{size}B")
        assert report["size"] <= size and not report["kept"]


MISHAPS = [
    Workshop.kill_the_driver,
    Workshop.press_ctrl_c,
    Workshop.cancel_the_run,
    Workshop.kill_the_step,
    Workshop.run_twice_at_once,
    Workshop.fail_the_step,
    Workshop.correct_the_data,
    Workshop.remove_what_was_built,
    Workshop.zero_objects,
    Workshop.edit_a_step_folder,
    Workshop.get_into_the_project,
    Workshop.resume_after_a_change,
    Workshop.collect,
]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 12))]
)
def test_mishaps_in_any_order(project, seed):
    shop = Workshop(project, seed)
    shop.run()
    for mishap in shop.rng.sample(MISHAPS, len(MISHAPS)):
        print(mishap.__name__)
        mishap(shop)
        shop.check()
        shop.run()
        shop.check()
