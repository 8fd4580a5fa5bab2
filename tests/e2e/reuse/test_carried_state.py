"""Each call sees the state that the plain script gives it, in every kind of process."""

import json
import sys

import pytest

# With a thread that a fork would miss, each task process is a fresh interpreter.
THREAD = """
    import threading
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
"""
JOBS = "compute: {__default__: {backend: local, env: {ON_TARGET: '1'}}}"
ENDING = """
    if __name__ == "__main__":
        import json
        guard()
        if sys.argv[1] == "plain":
            print(json.dumps(main()))
        else:
            print(json.dumps(sw.run(main).to_json()))
"""
slow = pytest.mark.slow
KINDS = ["fork", "fresh", pytest.param("job", marks=slow)]


def write(project, kind, text, ending=ENDING):
    if kind == "job":
        project.write("stepwell.yaml", JOBS)
    start = "\n    def guard(): ...\n" + (THREAD if kind == "fresh" else "")
    project.pipeline(start + text + ending)


def script(project, *words, **options):
    done = project.call(sys.executable, "pipeline.py", *words, **options)
    return json.loads(done.stdout.splitlines()[-1])


def run(project, way):
    return project.run() if way == "command" else script(project, "run")


def statuses(report):
    return {step["status"] for step in report["steps"]}


CONFIG = """
    import argparse, dataclasses, threading

    CFG = {"lr": 0, "layers": [1], "unused": 1, "lock": threading.Lock()}
    ARGS = argparse.Namespace(size=0)
    MODE = "import"

    class Options:
        depth = 0

    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        width: int = 0

    FROZEN = Frozen()

    def _counter():
        count = 0
        def add(n=0):
            nonlocal count
            count += n
            return count
        return add

    add = _counter()

    def scale(x): return x
    def by_default(cfg=CFG): return cfg["lr"]
"""
LOOP = """
    import decimal, json, logging, string, warnings
    import config
    from config import CFG

    NAME = None

    def look():
        with warnings.catch_warnings():
            try:
                warnings.warn("careful", FutureWarning)
                raises = False
            except FutureWarning:
                raises = True
        return [
            NAME, CFG["lr"], CFG["layers"][:], list(CFG), config.by_default(), config.MODE,
            config.ARGS.size, config.Options.depth, config.FROZEN.width, config.add(),
            config.scale(1), os.environ.get("STAGE"), str(decimal.Decimal(1) / 3), raises,
            logging.getLogger("train").level, string.digits, os.path.basename(os.getcwd()),
        ]

    show = sw.step(look)

    def choose(n):
        global NAME
        NAME = f"run {n}"
        CFG["lr"] = n
        CFG["layers"].append(n)
        CFG.pop("unused", None)
        config.MODE = config.ARGS.size = config.Options.depth = n
        object.__setattr__(config.FROZEN, "width", n)
        config.add(n)
        before = config.scale
        config.scale = lambda x: before(x) * n + CFG["lr"]
        os.environ["STAGE"] = str(n)
        decimal.getcontext().prec = n
        warnings.simplefilter("error", FutureWarning)
        logging.getLogger("train").setLevel(n)
        string.digits = str(n)
        os.chdir(Path(config.__file__).with_name(f"folder{n}"))
"""
BODY = """
    @sw.pipeline
    def main():
        seen = [show()]
        for n in (2, 3):
            choose(n)
            seen.append(show())
        return seen
"""
DYNAMIC = """
    @sw.pipeline(dynamic=True)
    def inner(n):
        first = show()
        choose(n)
        return [first, show(), inner(n + 1) if n < 4 else None]

    @sw.pipeline
    def main():
        choose(2)
        return inner(3)
"""


def write_loop(project, kind, body):
    project.write("config.py", CONFIG)
    for n in (2, 3, 4):
        project.write(f"folder{n}/empty", "")
    write(project, kind, LOOP + body)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["command", pytest.param("script", marks=slow)])
def test_each_call_sees_what_the_body_had_set_by_then(project, kind, way):
    write_loop(project, kind, BODY)
    expected = script(project, "plain")
    assert len({json.dumps(each) for each in expected}) == 3
    assert run(project, way)["result"] == expected
    again = run(project, way)
    assert (again["result"], statuses(again)) == (expected, {"reused"})


@pytest.mark.parametrize(
    "kind", ["fork", pytest.param("fresh", marks=slow), pytest.param("job", marks=slow)]
)
@pytest.mark.parametrize("way", ["command", pytest.param("script", marks=slow)])
def test_so_does_each_call_of_a_dynamic_pipeline(project, kind, way):
    write_loop(project, kind, DYNAMIC)
    expected = script(project, "plain")
    assert run(project, way)["result"] == expected
    if way == "command":
        assert statuses(project.json("plan", "pipeline.py")) == {"reused"}
