"""What one task leaves in a process, or inherits from the import, never hides in a result."""

import json
import sys

import pytest

MAPS = """
    import functools, io, itertools, logging, signal, warnings
    import helpers
    SEEN, COUNTER, TOTAL = [], itertools.count(), 0
    HANDLE = open("table.txt")

    @functools.cache
    def table():
        return Path("table.txt").read_text()

    @functools.cache
    def mode():
        return os.environ["MODE"]

    @functools.cache
    def region():
        return sw.context().labels["region"]

    @functools.cache
    def folder():
        return sw.context().output_dir

    @functools.cache
    def config():
        return {"seen": []}

    @functools.lru_cache
    def context():
        return sw.context()

    class Model:
        loaded = None

        @staticmethod
        @functools.cache
        def folder():
            return sw.context().output_dir

        @staticmethod
        def remember(n, seen=[]): return seen.append(n) or len(seen)

    def cached_file(n): return table()
    def cached_variable(n): return mode()
    def cached_label(n): return region()
    def cached_folder(n): return folder() == sw.context().output_dir
    def folder_on_class(n): return Model.folder() == sw.context().output_dir
    def appends(n): return SEEN.append(n) or len(SEEN)
    def counts(n): return next(COUNTER)
    def inherited(n): return HANDLE.read()
    def default(n, seen=[]): return seen.append(n) or len(seen)
    def static_default(n): return Model.remember(n)
    def argument(n, seen): return seen.append(n) or len(seen)

    def assigns(n):
        global TOTAL
        TOTAL += 1
        return TOTAL

    def on_class(n):
        fresh, Model.loaded = Model.loaded is None, n
        return fresh

    def lazy_state(n):
        import registry
        registry.NAMES.append(n)
        return len(registry.NAMES)

    def sets_variable(n):
        os.environ["COUNT"] = os.environ.get("COUNT", "") + "x"
        return os.environ["COUNT"]

    def in_library(n):
        import decimal
        decimal.getcontext().prec -= 1
        return decimal.getcontext().prec

    def cached_value(n): return config()["seen"].append(n) or len(config()["seen"])
    def cached_context(n): return context()._scope is sw.context()._scope

    def new_global(n):
        fresh, helpers.FIRST = not hasattr(helpers, "FIRST"), n
        return fresh

    def sets_alarm(n): return signal.alarm(600)

    def logs_to_file(n):
        logging.basicConfig(filename=sw.context().output_dir / "own.log")
        return (sw.context().output_dir / "own.log").exists()

    def filters_warnings(n):
        strictness = warnings.filters[0][0]
        warnings.simplefilter("error")
        return strictness

    def replaces_stream(n):
        before, sys.stdout = sys.stdout, io.StringIO()
        return type(before).__name__

    def innocent(n):
        import decimal  # a library with options, which its import sets up
        warnings.warn("careful")
        return os.getpid()

    def repeat(step, **fixed): return step.map(list(range(6)), **fixed)

    @sw.pipeline
    def main():
        steps = [cached_file, cached_variable, cached_label, appends, counts, inherited]
        steps += [default, assigns, on_class, lazy_state, sets_variable, in_library, innocent]
        steps += [cached_folder, folder_on_class, static_default, cached_value, cached_context]
        steps += [sets_alarm, logs_to_file, filters_warnings, replaces_stream, new_global]
        results = {each.__name__: repeat(sw.step(each)) for each in steps}
        return results | {"argument": repeat(sw.step(argument), seen=[])}
"""


SCRIPT = """
    if __name__ == "__main__":
        import json
        run = sw.run(main, {}, {"region": sys.argv[1]}, jobs=1)
        print(json.dumps(run.to_json()))
"""
# With a thread that a fork would miss, each task process is a fresh interpreter.
THREAD = """
    import threading
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
"""


def run_as(way, project, region):
    if way == "script":
        done = project.call(sys.executable, "pipeline.py", region, env={"MODE": region})
        return json.loads(done.stdout)
    flags = "-j", "1", "--label", f"region={region}"
    return project.run(*flags, env={"MODE": region})


@pytest.mark.parametrize(
    "way",
    [
        "command",
        pytest.param("script", marks=pytest.mark.slow),
        pytest.param("spawned", marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
@pytest.mark.slow
def test_items_that_share_a_process_are_as_if_alone(project, way):
    project.write("registry.py", "NAMES = []")
    project.write("helpers.py", "")
    project.pipeline((THREAD if way == "spawned" else "") + MAPS + SCRIPT)
    for version in ("old", "new"):
        project.write("table.txt", version)
        report = run_as(way, project, version)
        distinct = {name: set(values) for name, values in report["result"].items()}
        assert len(distinct.pop("innocent")) < 6  # or no process was shared, and this shows nothing
        assert {name: values for name, values in distinct.items() if len(values) > 1} == {}
        readers = {"cached_file", "cached_variable", "cached_label", "inherited"}
        assert all(distinct[name] == {version} for name in readers)
        if (way, version) == ("command", "old"):
            assert (report.folder("innocent") / "log.txt").read_text().count("Warning: care") == 6
    assert {step["name"] for step in report["steps"] if step["status"] == "ran"} == readers


@pytest.mark.parametrize("way", ["script", "spawned"])
def test_items_share_a_process_however_it_was_started(project, way):
    steps = """
    @sw.step
    def pid(n): return os.getpid()
    @sw.pipeline
    def main(): return pid.map(list(range(8)))
    """
    project.pipeline((THREAD if way == "spawned" else "") + steps + SCRIPT)
    assert len(set(run_as(way, project, "")["result"])) < 8


def test_calls_of_one_step_each_have_a_process_and_no_reason_but_being_new(project):
    project.pipeline("""
        @sw.step
        def advance(pids): return [*pids, os.getpid()]
        @sw.step
        def other(): ...
        @sw.pipeline
        def main(): return other(), advance(advance(advance([])))
    """)
    project.run("--until", "other")
    report = project.run()
    assert len(set(report["result"][1])) == 3
    assert report.reasons("advance-2") == [("new", "advance-2")]


def test_a_cached_read_of_a_file_argument_does_not_outlive_the_files_content(project):
    project.write("number.txt", "0")
    project.pipeline("""
        import functools
        @functools.cache
        def text(path): return Path(path).read_text()
        @sw.step
        def read(file): return text(os.fspath(file))
        @sw.step
        def write(n): Path("number.txt").write_text(str(n))
        @sw.pipeline
        def main():
            file, seen = sw.File("number.txt"), []
            for n in range(10):
                written = write.options(after=seen[-1:])(n // 8)
                seen.append(read.options(after=[written])(file))
            return seen
    """)
    assert "".join(project.run()["result"]) == "0000000011"


def test_a_cache_does_not_hide_that_one_item_reads_the_file_of_another(project):
    for name in "abcdef":
        project.write(f"texts/{name}.txt", "old")
    project.pipeline("""
        import functools
        @functools.cache
        def text(path): return Path(path).read_text()
        @sw.step
        def compare(file):
            return text(os.path.abspath("texts/d.txt")) if file.name >= "d" else ""
        @sw.pipeline
        def main(): return compare.map(sw.files("texts/*.txt"))
    """)
    project.run("-j", "1")
    project.write("texts/d.txt", "new")
    assert project.run("-j", "1")["result"][3:] == ["new"] * 3


@pytest.mark.slow
def test_an_item_never_draws_on_the_figure_of_another(project):
    project.pipeline("""
        import matplotlib.pyplot as plt
        plt.switch_backend("agg")
        plt.close(plt.plot([])[0].figure)  # the first figure is too slow for sharing
        @sw.step
        def lines(n): return len(plt.plot([n])[0].axes.lines)
        @sw.pipeline
        def main(): return lines.map(list(range(8)))
    """)
    assert project.run("-j", "1")["result"] == [1] * 8


def test_a_step_that_closes_every_descriptor_is_told_so(project):
    project.pipeline("""
        @sw.step
        def tidy(): os.closerange(3, 1000)
        @sw.pipeline
        def main(): return tidy()
    """)
    assert "closed a descriptor" in project.run(code=1).stderr


SEEDS = """
    import decimal, random
    import numpy as np

    @sw.step
    def draw(n):
        return [random.random(), np.random.rand(), str(decimal.Decimal(1) / 3)]

    @sw.pipeline
    def main(seed: int = -1, digits: int = 28):
        if seed >= 0:
            random.seed(seed)
            np.random.seed(seed)
        decimal.getcontext().prec = digits
        random.random() if seed < 0 else None
        return draw.map([1, 2, 3])
"""


@pytest.mark.slow
def test_seeds_and_options_set_in_the_body_count(project):
    project.pipeline(SEEDS)
    unseeded = project.run()["result"]
    assert len({number for item in unseeded for number in item[:2]}) == 6
    assert project.run()["result"] == unseeded
    one = project.run("-p", "seed=1")["result"]
    assert len({number for item in one for number in item[:2]}) == 6
    two = project.run("-p", "seed=2")
    assert two["result"] != one
    assert ("seed", "numpy.random") in two.reasons("draw")
    assert project.run("-p", "seed=1").statuses == {"draw": "reused"}
    assert project.run("-p", "digits=3")["result"][0][2] == "0.333"


WORK_AT_IMPORT = {
    "polars": "import polars as pl\n"
    "def work(): return pl.DataFrame({'a': range(50_000)}).sort('a').group_by('a').len().height",
    "openmp": "import numpy as np\nfrom sklearn.cluster import KMeans\n"
    "def work(): return len(KMeans(2, n_init=1).fit(np.arange(9_000.0).reshape(-1, 3)).labels_)",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", WORK_AT_IMPORT)
def test_threaded_work_at_import_neither_hangs_nor_costs_reuse(project, library):
    project.write("heavy.py", WORK_AT_IMPORT[library] + "\nROWS = work()")
    project.write("factor.txt", "1")
    project.pipeline("""
        import heavy

        @sw.step
        def total():
            return (heavy.work() == heavy.ROWS) * int(Path("factor.txt").read_text())

        @sw.pipeline
        def main():
            return total()
    """)
    assert project.run()["result"] == 1
    assert project.run().statuses == {"total": "reused"}
    project.write("factor.txt", "2")
    assert project.run()["result"] == 2


@pytest.mark.parametrize("config", ["", "observe: python"])
def test_items_that_read_files_share_a_process_and_each_has_its_own_reads(project, config):
    project.write("stepwell.yaml", config)
    for name in ("common", *range(30)):
        project.write(f"{name}.txt", "1")
    project.pipeline("""
        @sw.step
        def read(n):
            executed(os.getpid())
            return open(f"{n}.txt").read() + open("common.txt").read() + os.getenv("MORE", "")

        @sw.pipeline
        def main(): return read.map(range(30))
    """)
    project.run("-j", "1")
    assert len(project.executions()) < 15
    project.write("20.txt", "2")
    assert project.run().step("read")["items"] == {"ran": 1, "reused": 29, "failed": 0}
    project.write("common.txt", "3")
    assert set(project.run("-j", "1")["result"]) == {"13", "23"}
    assert set(project.run("-j", "1", env={"MORE": "4"})["result"]) == {"134", "234"}


@pytest.mark.slow
def test_an_item_that_changes_a_large_array_changes_only_its_own(project):
    project.pipeline("""
        import joblib, numpy as np

        @sw.step
        def make(): return np.asfortranarray(np.arange(3_000_000.0).reshape(3, -1))

        @sw.step
        def add(n, array):
            array[1] += n
            # The pool's workers must get the edited array, and not the stored one.
            [value] = joblib.Parallel(2)([joblib.delayed(np.ndarray.item)(array, 1, 1)])
            return type(array).__name__, array.flags.f_contiguous, value

        @sw.pipeline
        def main(): return add.map(range(3), array=make())
    """)
    expected = [["ndarray", True, 1_000_001 + n] for n in range(3)]
    assert project.run()["result"] == project.run("--refresh", "add")["result"] == expected


def test_a_read_in_a_cache_that_an_argument_brings_counts_for_every_item(project):
    project.pipeline("""
        import functools

        @functools.cache
        def load(): return open("word.txt").read()

        @sw.step
        def call(n, loader): return loader()

        @sw.pipeline
        def main(): return call.map(range(8), loader=load)
    """)
    for word in "ab":
        project.write("word.txt", word)
        assert project.run("-j", "1")["result"] == [word] * 8
